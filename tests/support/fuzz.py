"""Damaged imatrices and model headers, and all that the package does with a file that it reads."""

import copy
import json
import random
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from imatrix import Entry, Imatrix, ImatrixError, compare, inspect, load, merge
from imatrix.formats.model import read_model
from imatrix.report import charts
from imatrix.tools.inspect import origin

EDGES = [0, 1, 2, 3, 4, 8, 9, 31, 63, 64, 255, 0x7F800000, 0x7FA00000, 0x7F7FFFFF, 0xBF800000]
EDGES += [(1 << bits) + step for bits in (15, 16, 17, 22, 31, 32, 63, 64) for step in (-1, 0)]
JSON_VALUES: list[Any] = [None, True, -1, 0, 1, 3, 1 << 20, 1.5, float("nan"), "", "\ud800", [], {}]


def samples(folder: Path) -> dict[str, bytes]:
    """Small valid files that use every feature of their formats."""
    values = np.arange(1.0, 9.0).reshape(2, 4)
    entries = {
        "blk.0.attn_q.weight": Entry(values[:1], values[1:], np.array([8])),
        "blk.1.attn_q.weight": Entry(values[1:], None, np.array([8])),
        "blk.1.attn_output.weight": Entry(values[1:], None, np.array([8])),
        "blk.0.attn_k_b.weight": Entry(values, -values, np.array([8, 8]), per_head=True),
        "blk.0.ffn_up_exps.weight": Entry(values, None, np.array([5, 0]), guess=values),
        "cls.weight": Entry(0 * values[:1], None, np.array([0])),
    }
    metadata = {
        "model": {"name": "tiny", "architecture": "llama", "heads": 2},
        "settings": {"matmul": "ggml"},
        "neutral": ["cls.weight"],
        "shard": {"index": 1, "count": 3, "run": "a"},
        "n_layer_nextn": 1,
    }
    matrix = Imatrix(entries, chunk_count=2, chunk_size=4, datasets=["a", "b"], metadata=metadata)
    matrix.save(folder / "ours.gguf")
    matrix.save(folder / "legacy.dat")

    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_name("tiny")
    writer.add_custom_alignment(32)
    writer.add_uint16("split.count", 1)
    writer.add_uint16("split.no", 0)
    writer.add_float32("llama.rope.freq_base", 1e4)
    writer.add_token_list(["a", "bc", "def"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_tensor("output_norm.weight", np.ones(4, np.float32))
    writer.add_tensor("blk.0.ffn_up_exps.weight", np.ones((2, 2, 4), np.float16))
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("token_embd.weight", np.ones((2, 34), np.uint8), raw_dtype=q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    files = {
        path: (folder / path).read_bytes() for path in ("ours.gguf", "legacy.dat", "model.gguf")
    }
    return files | {"foreign.gguf": files["ours.gguf"].replace(b".notes.", b".other.")}


def mutate(sample: bytes, chance: random.Random) -> bytes:
    if b'{"guessed"' in sample and chance.random() < 0.25:
        return _mutate_notes(sample, chance)
    data = bytearray(sample)
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        at = chance.randrange(len(data) + 1)
        length = chance.choice([1, 4, 8, 32])
        match chance.randrange(10):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = chance.randbytes(length)
            case 3:
                origin = chance.randrange(len(sample))
                data[at : at + length] = sample[origin : origin + length]
            case 4 | 5:
                data[at : at + 1] = bytes(b ^ 1 << chance.randrange(8) for b in data[at : at + 1])
            case _:
                width = chance.choice([1, 4, 8])
                number = chance.choice(EDGES) % 256**width
                data[at : at + width] = number.to_bytes(width, "little")
    return bytes(data)


def _mutate_notes(sample: bytes, chance: random.Random) -> bytes:
    """Changes one value of our JSON metadata. Changed bytes alone seldom leave it valid JSON."""
    start = sample.index(b'{"guessed"')
    (length,) = struct.unpack_from("<Q", sample, start - 8)
    notes = parent = json.loads(sample[start : start + length])
    while True:
        key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not isinstance(parent[key], dict | list) or chance.random() < 0.2:
            break
        parent = parent[key]
    parent[key] = copy.copy(chance.choice(JSON_VALUES))
    text = json.dumps(notes).encode()
    text += b" " * ((length - len(text)) % 32)  # Keeps the tensors aligned.
    return sample[: start - 8] + struct.pack("<Q", len(text)) + text + sample[start + length :]


def exercise(path: Path) -> str:
    """Reads `path` as a model and as an imatrix, and says what it passed for."""
    with suppress(ImatrixError):
        header = read_model(path)
        header.identity()
        header.needing_entries()
        return "model"
    try:
        matrix = load(path)
    except ImatrixError as refusal:
        assert str(path) in str(refusal)
        return "refused"
    report = inspect(matrix)
    origin(report)
    with np.errstate(all="ignore"):
        charts.tensor_map(report)
        for draw in (charts.expert_map, charts.head_maps, charts.strongest_columns):
            draw(matrix)
    for weights in (None, [1, 2]):
        with suppress(ImatrixError):
            merge([matrix, matrix], weights=weights)
    for output in (path.with_name("copy.gguf"), path.with_name("copy.dat")):
        try:
            matrix.save(output)
        except ImatrixError:
            continue
        assert len(compare(load(output), matrix).entries) == len(matrix)
    return "imatrix"

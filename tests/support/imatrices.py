"""Imatrices for tests, and their files built byte by byte, apart from the code under test."""

import struct

import numpy as np

from imatrix.matrix import Entry, Imatrix

Q, K, EXPERTS, HEADS = (
    f"blk.0.{kind}.weight" for kind in ("attn_q", "attn_k", "ffn_up_exps", "attn_k_b")
)


def entry(means, counts, mean_x=None, **options):
    """From what the means of x² and of x are to be."""
    counts = np.atleast_1d(counts)
    sums = None if mean_x is None else np.atleast_2d(mean_x) * counts[:, None]
    return Entry(np.atleast_2d(means) * counts[:, None], sums, counts, **options)


def plain(*names, mean=2.0, **options):
    return Imatrix({name: entry([mean, 3], 10) for name in names}, **options)


def full():
    """Uses every feature. tests/formats/version-1.gguf holds it."""
    entries = {
        Q: entry([1, 2, 4], 128, mean_x=[0.5, -1, 0]),
        HEADS: entry([[1, 2], [3, 4]], [128, 128], mean_x=[[1, 1], [-1, 2]], per_head=True),
        EXPERTS: entry([[2, 4], [0, 0], [6, 8]], [100, 0, 28], guess=[[2, 4], [4, 6], [6, 8]]),
        "cls.weight": entry([0, 0], 0),
    }
    metadata = {
        "model": {"name": "Tiny", "architecture": "llama", "fingerprint": "f", "lineage": "l"},
        "settings": {"matmul": "ggml"},
        "neutral": ["cls.weight"],
        "shard": {"index": 1, "count": 2, "run": "r"},
        "run": {"stopped": "end"},
        "n_layer_nextn": 1,
    }
    datasets = ["código.txt", "chat.jsonl"]
    return Imatrix(entries, chunk_count=2, chunk_size=64, datasets=datasets, metadata=metadata)


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def text_value(text):
    return struct.pack("<I", 8) + string(text)


def uint32(number):
    return struct.pack("<II", 4, number)


KEYS = {
    "general.type": text_value("imatrix"),
    "imatrix.datasets": struct.pack("<IIQ", 9, 8, 1) + string("/home/a/text.txt"),
    "imatrix.chunk_count": uint32(3),
    "imatrix.chunk_size": uint32(128),
}
TENSORS = {Q + ".in_sum2": [[4, 8]], Q + ".counts": [[2]]}


def gguf_bytes(tensors=TENSORS, keys=None, *, type=0, shift=0):
    """`keys` adds to the standard ones, or with None takes one away."""
    keys = {key: value for key, value in (KEYS | (keys or {})).items() if value is not None}
    tensors = list(tensors.items() if isinstance(tensors, dict) else tensors)
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    head += b"".join(string(key) + value for key, value in keys.items())
    data = b""
    for name, values in tensors:
        array = np.asarray(values, "<f4")
        layout = f"<I{array.ndim}QIQ"
        offset = max(len(data) + shift, 0)
        head += string(name) + struct.pack(layout, array.ndim, *array.shape[::-1], type, offset)
        data += array.tobytes() + bytes(-array.nbytes % 32)
    return head + bytes(-len(head) % 32) + data


def dat_bytes(entries=((Q, 2, [4, 8]),), trailer=(3, b"text.txt")):
    """`entries` are (name, calls, values)."""
    data = struct.pack("<i", len(entries))
    for name, calls, values in entries:
        name = name if isinstance(name, bytes) else name.encode()
        data += struct.pack("<i", len(name)) + name
        data += struct.pack(f"<ii{len(values)}f", calls, len(values), *values)
    if trailer:
        data += struct.pack("<ii", trailer[0], len(trailer[1])) + trailer[1]
    return data


def written(path, data):
    path.write_bytes(data)
    return path

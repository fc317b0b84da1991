import gzip
import json
import os
import random
import struct
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from imatrix.errors import FormatError
from imatrix.formats.imatrices import load
from tests.support import fuzz
from tests.support.imatrices import (
    TENSORS,
    Q,
    dat_bytes,
    gguf_bytes,
    string,
    text_value,
    uint32,
    written,
)

GOOD, GOOD_DAT = gguf_bytes(), dat_bytes()
HUGE = 1 << 60


def patched(data, offset, code, value):
    packed = struct.pack(code, value)
    return data[:offset] + packed + data[offset + len(packed) :]


def with_key(code, *values):
    return gguf_bytes(keys={"k": struct.pack(code, *values)})


def with_tensor(suffix, values):
    return gguf_bytes(TENSORS | {Q + suffix: values})


def with_notes(text=None, version=1, **parts):
    text = text or json.dumps({"heads": {}, "guessed": {}, "metadata": {}} | parts)
    keys = {"imatrix.notes.version": uint32(version), "imatrix.notes.json": text_value(text)}
    return gguf_bytes(keys=keys)


SHAPE = GOOD.index(b".in_sum2") + len(".in_sum2") + 4
MALFORMED = {
    "empty": (b"", "is empty"),
    "head counts": (with_notes(metadata={"attention_heads": {Q: "9"}}), "attention_heads"),
    "two bytes": (b"GG", "cut off"),
    "zeros": (bytes(4096), "all zeros"),
    "noise": (random.Random(0).randbytes(4096), "neither GGUF nor .dat"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
    "html": (b"\n<!DOCTYPE html>\n<html><title>404</title>", "HTML"),
    "html after a bom": (b"\xef\xbb\xbf<html>", "HTML"),
    "text": ("Entry not found é\r\n".encode(), "a text file"),
    "utf-16 text": ("some text".encode("utf-16"), "a text file"),
    "gzip": (gzip.compress(GOOD, mtime=0), "compressed archive"),
    "safetensors": (struct.pack("<Q", 8) + b'{"a":{}}', "safetensors"),
    "version": (patched(GOOD, 4, "<I", 4), "version 4"),
    "big-endian": (patched(GOOD, 4, ">I", 3), "big-endian"),
    "tensor count": (patched(GOOD, 8, "<Q", HUGE), f"claims {HUGE} tensors"),
    "key count": (patched(GOOD, 16, "<Q", HUGE), f"claims {HUGE} keys"),
    "key length": (patched(GOOD, 24, "<Q", HUGE), "a key's name is"),
    "key twice": (GOOD.replace(string("imatrix.chunk_size"), string("general.type")), "twice"),
    "key type": (with_key("<I", 13), "unknown type 13"),
    "nested array": (with_key("<IIQ", 9, 9, 1), "unknown type 9"),
    "string length": (with_key("<IQ", 8, HUGE), f"claims {HUGE} bytes"),
    "array length": (with_key("<IIQ", 9, 6, HUGE), "ends within the key 'k'"),
    "number of strings": (with_key("<IIQ", 9, 8, HUGE), f"claims {HUGE} strings"),
    "string in an array": (with_key("<IIQQ", 9, 8, 2, (1 << 64) - 1), "ends within the key 'k'"),
    "alignment": (gguf_bytes(keys={"general.alignment": uint32(0)}), "power of two"),
    "long name": (gguf_bytes({"n" * 64: [1]}), "limit is 63"),
    "name's encoding": (gguf_bytes({b"\xff.counts": [1]}), "not UTF-8"),
    "tensor twice": (gguf_bytes([*TENSORS.items()] * 2), "occurs twice"),
    "dimensions": (with_tensor(".in_sum2", np.ones((1,) * 5)), "5 dimensions"),
    "shape": (patched(GOOD, SHAPE, "<Q", HUGE), "ends within the tensor"),
    "overlap": (gguf_bytes(shift=-32), "does not start where"),
    "unknown type": (gguf_bytes(type=200), "unknown type 200"),
    "partial block": (gguf_bytes(type=8), "whole blocks"),
    "not f32": (gguf_bytes(type=26), "not F32"),
    "no entries": (gguf_bytes({}), "without imatrix entries"),
    "no counts": (gguf_bytes({Q + ".in_sum2": [1]}), "no counts"),
    "no squares": (gguf_bytes({Q + ".counts": [1]}), "no in_sum2"),
    "no values": (with_tensor(".counts", []), "no values"),
    "indivisible": (with_tensor(".counts", [1, 1, 1]), "do not divide"),
    "sums of another size": (with_tensor(".in_sum", [1]), "differ in size"),
    "negative count": (with_tensor(".counts", [-1]), "a count of"),
    "nan count": (with_tensor(".counts", [np.nan]), "a count of"),
    "enormous count": (with_tensor(".counts", [1e30]), "a count of"),
    "newer notes": (with_notes("anything", version=2), "version 2.*upgrade"),
    "notes' version": (with_notes(version=0), "missing or invalid"),
    "notes' json": (with_notes("{"), "notes.json is invalid"),
    "notes' depth": (with_notes("[" * 50_000), "nested too deeply"),
    "notes' model": (with_notes(metadata={"model": 1}), "'model' is malformed"),
    "notes' heads": (with_notes(heads={Q: 3}), "into 3 heads"),
    "notes' guess": (with_notes(guessed={Q: [1]}), "no matrix 1"),
    "dat without entries": (dat_bytes([]), "no entries"),
    "dat entry count": (patched(dat_bytes(trailer=None), 0, "<i", 2), "within entry 2 of 2"),
    "dat name length": (patched(GOOD_DAT, 4, "<i", -1), "-1 bytes long"),
    "dat empty name": (dat_bytes([("", 1, [1])]), "no valid name"),
    "dat name twice": (dat_bytes([(Q, 1, [1])] * 2), "occurs twice"),
    "dat calls": (dat_bytes([(Q, -1, [1])]), "from -1 calls"),
    "dat no values": (dat_bytes([(Q, 1, [])]), "claims 0 values"),
    "dat value count": (patched(GOOD_DAT, 12 + len(Q), "<i", (1 << 31) - 1), "cut off"),
    "dat chunks": (dat_bytes(trailer=(-1, b"")), "no number of chunks"),
    "dat files end to end": (GOOD_DAT * 2, "bytes follow its end"),
}


@pytest.mark.parametrize(("data", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_file_is_refused_with_its_cause_and_little_memory(tmp_path, data, cause):
    path = written(tmp_path / "bad.gguf", data)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=f"bad.gguf .*{cause}"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_file_cut_at_any_byte_is_said_to_be_cut_off(tmp_path):
    whole_gguf = GOOD.rstrip(b"\0")  # The last padding holds nothing.
    without_trailer = dat_bytes(trailer=None)  # Which is a valid file.
    for data in (whole_gguf, GOOD_DAT):
        for length in range(1, len(data)):
            if data[:length] != without_trailer:
                with pytest.raises(FormatError, match="is cut off"):
                    load(written(tmp_path / "cut", data[:length]))


def test_a_model_is_not_taken_for_an_imatrix(dense_model):
    with pytest.raises(FormatError, match="is a model, not an imatrix"):
        load(dense_model)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    with pytest.raises(FormatError, match="does not exist"):
        load(tmp_path / "absent")
    with pytest.raises(FormatError, match="is a folder"):
        load(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(FormatError, match="is a pipe"):
            load(tmp_path / "pipe")


@pytest.mark.filterwarnings("error")
def test_mutated_files_are_refused_or_wholly_usable(tmp_path):
    chance, samples = random.Random(0), list(fuzz.samples(tmp_path).values())
    outcomes = Counter(
        fuzz.exercise(written(tmp_path / "case", fuzz.mutate(chance.choice(samples), chance)))
        for _ in range(1000)
    )
    assert min(outcomes[outcome] for outcome in ("refused", "imatrix", "model")) > 30

"""What the tests of whole runs share."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import imatrix
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.store import documents, migrations
from imatrix.store.keys import Key
from imatrix.store.workdir import WorkDir

# One worker, which starts soonest, and no choice that depends on the clock.
QUICK = {"ctx_size": 64, "threads": 1, "matmul": "ggml"}
QUICK_FLAGS = ("-c", "64", "-t", "1", "--matmul", "ggml")
POISON = "~"  # A byte that gives NaN in a poisoned model.


def distances(ours, theirs):
    """For each entry of `theirs`, the L1 distance of the importances over their L1 norm."""
    return [
        np.abs(ours[name].importance.ravel() - entry.importance.ravel()).sum()
        / entry.importance.sum()
        for name, entry in theirs.items()
    ]


def assert_same(ours, theirs, within=1e-6):
    assert ours.keys() == theirs.keys()
    assert ours.chunk_count == theirs.chunk_count
    assert max(distances(ours, theirs)) < within
    for name, entry in theirs.items():
        assert (ours[name].counts == entry.counts).all()
        if entry.sums is not None:
            gap = np.abs(ours[name].sums.ravel() - entry.sums.ravel()).sum()
            assert gap <= 10 * within * np.abs(entry.sums).sum()


def smallest_budget(model, text, **options):
    with pytest.raises(imatrix.OptionError, match="smallest --max-memory") as refusal:
        imatrix.collect(model, text, max_memory="1M", **options)
    return re.search(r"works is (\w+)", str(refusal.value))[1]


def poison(tensors):
    """Makes one token overflow in the second layer's feed-forward block, and nowhere before."""
    for name in tensors:
        if name.endswith(("attn_output.weight", "ffn_down.weight")):
            tensors[name][0] = 0  # Only the embedding writes to the first channel.
        elif name.endswith("norm.weight"):
            tensors[name][0] = 1e30 if name == "blk.1.ffn_norm.weight" else 0
    tensors["token_embd.weight"][:, 0] = 0
    tensors["token_embd.weight"][ord(POISON), 0] = 10


def chunked_text(path, poisoned, count):
    """Chunks of 64 bytes, and so of 64 tokens in the tiny models. Some hold the poison."""
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (count, 64))
    letters[list(poisoned), 20] = POISON
    path.write_text("".join(letters.ravel()))
    return path


def checkpoint_in(folder):
    """Of any version, and whichever run it is from."""
    work = WorkDir(Path(folder), lambda place: migrations.checkpoint(place, Key(""), []))
    return Checkpoint(work, work.records["run"].key)


def saved_state(output):
    return checkpoint_in(f"{output}.checkpoint").state


def flip_a_bit(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if place is None else place] ^= 1
    path.write_bytes(data)


def with_other_costs(file, path, change):
    """A sound copy of a file of sensitivities, whose content `change` has altered."""
    content = json.loads(file.read_text())
    change(content)
    del content["checksum"]
    documents.write(path, content.pop("format"), content.pop("version"), content)
    return path

"""checkpoint-1 was written by version 1, and must open in every later release."""

import shutil
from pathlib import Path

import pytest

import imatrix
from imatrix.collection import checkpoint
from imatrix.collection.checkpoint import Checkpoint
from imatrix.collection.streaming import Pending
from imatrix.collection.tally import Tally
from imatrix.matrix import Entry, Imatrix

VERSION_1 = Path(__file__).with_name("checkpoint-1")


def example():
    def matrix(scale, sums=None, chunks=0):
        entries = {
            "blk.0.ffn_up_exps.weight": Entry([[scale / 3, 2], [0, 0]], sums, [2**40 + 1, 0]),
            "blk.0.attn_k_b.weight": Entry([[1, 2], [3, scale]], sums, [5, 5], per_head=True),
        }
        return Imatrix(entries, chunk_count=chunks, chunk_size=64 if scale == 9 else 0)

    sums = [[-0.1, 0.2], [0.0, 0.0]]
    total = Tally(matrix(1, sums, 3), matrix(2), matrix(4), loss=7.5, scored=93, taken=4)
    total.left_out, total.digest = {2: "blk.0.attn_k_b.weight"}, "abc"
    pending = Pending(6, "def", "graph", 17, "carry-0", Tally(matrix(5, sums)))
    identity = {"model": "m", "text": "t", "options": {"ctx_size": 64}}
    return Checkpoint(identity, {"matmul": {"F16": "blas"}}, total, pending, matrix(9, chunks=2))


def plain(value):
    if isinstance(value, Imatrix):
        return value.chunk_count, {name: plain(entry) for name, entry in value.items()}
    if isinstance(value, Checkpoint | Pending | Tally | Entry):
        return {key: plain(field) for key, field in vars(value).items()}
    return value.tolist() if hasattr(value, "tolist") else value


def test_version_1_opens_whole():
    found, expected = checkpoint.load(VERSION_1), example()
    assert found.earlier["blk.0.attn_k_b.weight"].squares.tolist() == [[1, 2], [3, 9]]
    found.earlier = expected.earlier = None  # That is an imatrix file, and so float32.
    assert plain(found) == plain(expected)


def test_what_is_saved_comes_back_to_the_bit(tmp_path):
    (tmp_path / "carry-0").write_bytes(b"state")
    (tmp_path / "carry-old").touch()
    state = example()
    state.earlier = None
    checkpoint.save(tmp_path, state)
    assert plain(checkpoint.load(tmp_path)) == plain(state)
    assert {path.name for path in tmp_path.iterdir()} == {"state.npz", "carry-0"}


def test_a_pass_whose_carried_state_is_cut_off_is_done_again(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    (folder / "carry-0").write_bytes(b"st")
    found = checkpoint.load(folder)
    assert (found.pending, found.tally.taken) == (None, 4)


def test_a_later_version_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 99)
        checkpoint.save(tmp_path, Checkpoint({}, {}, Tally()))
    with pytest.raises(imatrix.FormatError, match="version 99"):
        checkpoint.load(tmp_path)

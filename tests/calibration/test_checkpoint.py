"""checkpoint-1 and refining-1 were written by version 1, and must open in every later release."""

import json
import shutil
from pathlib import Path

import pytest

import imatrix
from imatrix.calibration import checkpoint
from imatrix.calibration.checkpoint import Checkpoint
from imatrix.calibration.state import Pass, RunState
from imatrix.calibration.stats import ChunkStats
from imatrix.matrix import Entry, Imatrix

VERSION_1 = Path(__file__).with_name("checkpoint-1")
REFINING_1 = Path(__file__).with_name("refining-1")


def example():
    def matrix(scale, sums=None, chunks=0):
        entries = {
            "blk.0.ffn_up_exps.weight": Entry([[scale / 3, 2], [0, 0]], sums, [2**40 + 1, 0]),
            "blk.0.attn_k_b.weight": Entry([[1, 2], [3, scale]], sums, [5, 5], per_head=True),
        }
        return Imatrix(entries, chunk_count=chunks)

    sums = [[-0.1, 0.2], [0.0, 0.0]]
    total = ChunkStats(matrix(1, sums, 3), matrix(2), matrix(4), loss=7.5, scored=93, taken=4)
    total.left_out, total.digest = {2: "blk.0.attn_k_b.weight"}, "abc"
    pending = Pass(6, "def", "graph", 17, "carry-0", ChunkStats(matrix(5, sums)))
    identity = {"model": "m", "text": "t", "options": {"ctx_size": 64}}
    return RunState(identity, {"matmul": {"F16": "blas"}}, total, pending)


def plain(value):
    if isinstance(value, Imatrix):
        return value.chunk_count, {name: plain(entry) for name, entry in value.items()}
    if isinstance(value, RunState | Pass | ChunkStats | Entry):
        return {key: plain(field) for key, field in vars(value).items()}
    return value.tolist() if hasattr(value, "tolist") else value


def test_version_1_opens_whole():
    found = Checkpoint(VERSION_1).load()
    earlier = imatrix.load(VERSION_1 / found.files.pop("earlier"))
    assert earlier["blk.0.attn_k_b.weight"].squares.tolist() == [[1, 2], [3, 9]]
    assert plain(found) == plain(example())


def test_refinings_version_1_opens_whole():
    found = Checkpoint(REFINING_1).load()
    assert (found.pending.cut, found.pending.stats.left_out) == (41, {3: "blk.0.ffn_down.weight"})
    assert found.notes["outcomes"]["blk.0.ffn_up_exps.weight"] == {"it saw too few rows": 2}
    assert found.files.keys() == {"part 0", "inputs of blk.1.attn_q.weight"}
    assert found.all_files() | {"refining.json"} == {path.name for path in REFINING_1.iterdir()}


def test_what_is_saved_comes_back_to_the_bit_and_replaces_only_our_own_files(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    (folder / "carry-pigeons").touch()
    state, kept = example(), Checkpoint(folder)
    state.pending.carry, state.notes = kept.new_file("carry"), {"any": ["JSON"]}
    (folder / state.pending.carry).write_bytes(b"state")
    (folder / kept.new_file("carry")).touch()
    kept.save(state)
    kept.tidy()
    assert plain(Checkpoint(folder).load()) == plain(state)
    assert {p.name for p in folder.iterdir()} == {"state.npz", state.pending.carry, "carry-pigeons"}


@pytest.mark.parametrize("fixture", [VERSION_1, REFINING_1])
def test_a_pass_whose_carried_state_is_cut_off_is_done_again(tmp_path, fixture):
    folder = shutil.copytree(fixture, tmp_path / "copy")
    next(folder.glob("carry-*")).write_bytes(b"st")
    found = Checkpoint(folder).load()
    assert (found.pending, found.total.taken) == (None, 4 if fixture == VERSION_1 else 0)


def test_a_later_version_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 99)
        Checkpoint(tmp_path).save(RunState())
    with pytest.raises(imatrix.FormatError, match="version 99"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"carry": "../refining.json"},
        {"sizes": {}},
        {"sizes": {"../out.gguf": 1}},
        {"parts": ["part-ffffffffffffffff"]},
        {"cut": "41"},
        {"outcomes": []},
        {"identity": None},
    ],
)
def test_a_damaged_checkpoint_of_refining_is_refused(tmp_path, change):
    path = shutil.copytree(REFINING_1, tmp_path / "copy") / "refining.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(imatrix.FormatError, match=r"damaged.*start afresh"):
        Checkpoint(path.parent).load()


@pytest.mark.parametrize("pattern", ["part-*", "inputs-*", "*.json"])
def test_a_checkpoint_with_a_file_cut_off_is_refused(tmp_path, pattern):
    [path] = shutil.copytree(REFINING_1, tmp_path / "copy").glob(pattern)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(imatrix.FormatError, match="damaged"):
        Checkpoint(path.parent).load()

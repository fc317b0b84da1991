"""checkpoint-1 and refining-1 were written by version 1, and must open in every later release."""

import json
import shutil
from pathlib import Path

import pytest

import imatrix
from imatrix.matrix import Entry, Imatrix
from imatrix.pipeline.checkpoint import Checkpoint, Pass, RunState
from imatrix.pipeline.stats import ChunkStats
from imatrix.store import workdir
from imatrix.store.keys import Key
from tests.support.runs import checkpoint_in, flip_a_bit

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
    return RunState({"matmul": {"F16": "blas"}}, total, pending)


def plain(value):
    if isinstance(value, Imatrix):
        return value.chunk_count, {name: plain(entry) for name, entry in value.items()}
    if isinstance(value, RunState | Pass | ChunkStats | Entry):
        return {key: plain(field) for key, field in vars(value).items()}
    return value.tolist() if hasattr(value, "tolist") else value


def test_version_1_opens_whole():
    found = checkpoint_in(VERSION_1).state
    earlier = imatrix.load(VERSION_1 / found.files.pop("earlier"))
    assert earlier["blk.0.attn_k_b.weight"].squares.tolist() == [[1, 2], [3, 9]]
    assert plain(found) == plain(example())


def test_refinings_version_1_keeps_its_encoded_tensors():
    found = checkpoint_in(REFINING_1).state
    assert found.pending.stats.left_out == {3: "blk.0.ffn_down.weight"}
    assert found.notes["outcomes"]["blk.0.ffn_up_exps.weight"] == {"it saw too few rows": 2}
    assert found.files == {"part 0": next(REFINING_1.glob("part-*")).name}


def test_what_is_saved_comes_back_to_the_bit_and_replaces_only_our_own_files(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    (folder / "carry-pigeons").touch()
    kept = checkpoint_in(folder)
    state = kept.state = example()
    carry = kept.new_file("carry")
    carry.write_bytes(b"state")
    state.pending.carry, state.notes = carry.name, {"any": ["JSON"]}
    kept.new_file("carry")
    kept.save()
    kept.tidy()
    assert plain(checkpoint_in(folder).state) == plain(state)
    names = {path.name for path in folder.iterdir() if not path.name.startswith("sums-")}
    assert names == {"state.json", "state.copy.json", carry.name, "carry-pigeons"}

    flip_a_bit(carry)
    found = checkpoint_in(folder).state
    assert (found.pending.cut, found.pending.carry, found.total.taken) == (0, "", 4)


def test_a_pass_of_version_1_whose_carried_state_is_cut_off_is_done_again(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    next(folder.glob("carry-*")).write_bytes(b"st")
    found = checkpoint_in(folder).state
    assert (found.pending.cut, found.total.taken) == (0, 4)


def test_a_later_version_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(workdir, "VERSION", 99)
        Checkpoint(workdir.WorkDir(tmp_path), Key("")).save()
    with pytest.raises(imatrix.FormatError, match="version 99"):
        checkpoint_in(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"sizes": {"../out.gguf": 1}},
        {"outcomes": 1},
        {"identity": None},
    ],
)
def test_a_damaged_checkpoint_of_refining_is_refused(tmp_path, change):
    path = shutil.copytree(REFINING_1, tmp_path / "copy") / "refining.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(imatrix.FormatError, match=r"damaged.*start afresh"):
        checkpoint_in(path.parent)


def test_a_run_whose_output_is_cut_off_starts_again(tmp_path, caplog):
    [path] = shutil.copytree(REFINING_1, tmp_path / "copy").glob("part-*")
    path.write_bytes(path.read_bytes()[:-2])
    assert not checkpoint_in(path.parent).saved
    assert f"{path.name} is not as it was saved" in caplog.text

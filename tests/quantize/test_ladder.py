"""Several types that are refined side by side."""

import shutil

import pytest

from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.session import Session
from imatrix.pipeline.streams import Visit
from imatrix.stages.refine.room import Room
from imatrix.workflows.quantize import quantize
from tests.quantize.test_refine import QUICK, watch_jobs
from tests.support import random_models as models

TYPES = ["Q4_0", "Q3_K_M", "Q4_K_S"]


@pytest.fixture(scope="module")
def refine(tmp_path_factory, text_file):
    """Gives each type's bytes."""
    model = models.dense(tmp_path_factory.mktemp("ladder") / "M-BF16.gguf", weight_type="BF16")

    def run(folder, types=TYPES):
        results = quantize(model, folder, types, files=text_file, **QUICK | {"chunks": 3})
        return {result.type: result.outputs[0].read_bytes() for result in results}

    return run


@pytest.fixture(scope="module")
def alone(refine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return {kind: refine(folder, [kind])[kind] for kind in TYPES}


@pytest.fixture(scope="module")
def stopped(refine, tmp_path_factory):
    """In the third window's saving, when only the second model has been saved."""
    folder, save, saves = tmp_path_factory.mktemp("stopped"), Checkpoint.save, []

    def saving(self):
        if len(saves) == 7:
            raise KeyboardInterrupt
        saves.append(save(self))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", saving)
        refine(folder)
    return folder


def count_windows(monkeypatch):
    starts, run = [], Visit.run_original
    monkeypatch.setattr(
        Visit, "run_original", lambda it, *a: starts.append(it.window.start) or run(it, *a)
    )
    return starts


@pytest.mark.parametrize(("at_once", "in_memory"), [(3, True), (2, False)])
def test_each_has_the_bytes_that_it_has_alone(
    refine, alone, tmp_path, monkeypatch, at_once, in_memory
):
    starts = count_windows(monkeypatch)
    if not in_memory:
        monkeypatch.setattr(Room, "models", lambda *_: at_once)
        monkeypatch.setattr(Session, "spare_memory", lambda _: 0)
    assert refine(tmp_path) == alone
    assert starts.count(0) == -(-len(TYPES) // at_once)
    assert len(list(tmp_path.iterdir())) == len(TYPES)


@pytest.mark.parametrize(
    ("calls", "repeats_the_pass"), [([TYPES[::-1]], False), ([TYPES[:1], TYPES[1:]], True)]
)
def test_they_go_on_together_or_apart(
    refine, alone, stopped, tmp_path, monkeypatch, calls, repeats_the_pass
):
    folder = shutil.copytree(stopped, tmp_path / "copy")
    starts, jobs = count_windows(monkeypatch), watch_jobs(monkeypatch)
    assert {kind: data for types in calls for kind, data in refine(folder, types).items()} == alone
    encoded = {conversion.source.name for job in jobs for conversion in job.conversions}
    assert "blk.1.attn_q.weight" in encoded and "blk.0.attn_q.weight" not in encoded
    assert (0 in starts) == repeats_the_pass

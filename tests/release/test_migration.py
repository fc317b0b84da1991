"""Real releases of each version of the state, which go on with all of their finished work.

release-1.zip is a finished one. The others were killed while they refined their second model. To
write one for a new version, run this file with its name; `imatrix` is taken from PYTHONPATH.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import imatrix
from tests.support import random_models as models

HERE = Path(__file__).parent
OPTIONS = {"sizes": "6bpw", "refine": True, "ctx_size": 32, "chunks": 4, "test_chunks": 2}


def model_in(folder):
    def level(tensors):  # Their exponentials may differ in the last bit between machines.
        tensors.update({n: np.ones_like(t) for n, t in tensors.items() if t.ndim == 1})

    return models.dense(folder / "Tiny.gguf", width=64, layers=1, weight_type="F16", alter=level)


def files(folder):
    return {path.read_bytes() for path in folder.glob("Tiny-*") if "imatrix" not in path.name}


@pytest.mark.parametrize("version", [1, 2])
def test_a_killed_release_goes_on_with_all_of_its_work(version, tmp_path, caplog):
    caplog.set_level("INFO")
    model, folder, stages = model_in(tmp_path), tmp_path / "out", set()
    shutil.unpack_archive(HERE / f"killed-{version}.zip", folder)
    before = files(folder)
    schedule = imatrix.release(model, folder, "Q4_0", dry_run=True, **OPTIONS).schedule
    assert [file.done for file in schedule.files if file.kind == "model"] == [True, False]

    watch = {"progress": lambda report: stages.add(report.description.split()[0])}
    result = imatrix.release(model, folder, "Q4_0", **OPTIONS | watch)
    assert "Resuming after" in caplog.text and "Measuring" not in stages
    assert all(made.refined and made.kld < 0.05 for made in result.models)
    assert before < files(folder)
    assert [made.tag for made in result.models] == ["Q4_0_refined", "6bpw_refined"]
    assert not [path for path in (folder / ".imatrix").iterdir() if path.is_dir()]

    stages.clear()
    imatrix.release(model, folder, "Q4_0", **OPTIONS | watch)
    assert not stages


def test_a_refined_file_of_version_1_keeps_its_name_from_a_standard_one(tmp_path):
    shutil.unpack_archive(HERE / "killed-1.zip", tmp_path / "out")
    with pytest.raises(imatrix.OutputError, match=r"Q4_0\.gguf is in the way.*another kind"):
        imatrix.release(model_in(tmp_path), tmp_path / "out", "Q4_0", chunks=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 9, "format": "imatrix work"}, "has version 9, .* upgrade imatrix"),
        ({"format": "other"}, "damaged, or another program's"),
        ({"steps": []}, "damaged"),
        ({"steps": {"s": {"inputs": "", "files": {"../x": ""}, "facts": {}}}}, "outside"),
    ],
)
def test_a_state_that_cannot_be_trusted_is_refused(tmp_path, change, message):
    shutil.unpack_archive(HERE / "release-1.zip", tmp_path)
    path = tmp_path / ".imatrix/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(imatrix.FormatError, match=message):
        imatrix.release(model_in(tmp_path), tmp_path, "Q4_0", dry_run=True)


def test_the_files_of_a_finished_release_are_still_ours_and_bad_figures_are_dropped(tmp_path):
    shutil.unpack_archive(HERE / "release-1.zip", tmp_path / "out")
    state = json.loads((path := tmp_path / "out/.imatrix/state.json").read_text())
    state["steps"]["Tiny score Q4_0"]["facts"]["kld"] = "x"
    path.write_text(json.dumps(state))
    options = {"ctx_size": 32, "chunks": 1, "test_chunks": 1}
    result = imatrix.release(model_in(tmp_path), tmp_path / "out", "Q4_0", **options)
    assert result.card.name == "README.md" and result.models[0].kld < 0.05
    assert not list(path.parent.glob("changed-*"))


def _die_in_the_second_model(folder):
    def watch(report):
        if any(folder.glob("Tiny-Q4_0*.gguf")) and any(folder.rglob("*.checkpoint/state.*")):
            for junk in folder.rglob(".*.lock"):
                junk.unlink()
            shutil.make_archive(HERE / sys.argv[1], "zip", folder)
            os._exit(0)

    # Refined models that are missing together are finished together.
    model = model_in(folder.parent)
    imatrix.release(model, folder, "Q4_0", **OPTIONS)
    next(folder.glob("Tiny-*6bpw*.gguf")).unlink()
    imatrix.release(model, folder, "Q4_0", progress=watch, **OPTIONS)


if __name__ == "__main__":
    _die_in_the_second_model(Path(tempfile.mkdtemp(), "out"))

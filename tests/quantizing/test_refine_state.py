import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import imatrix
from imatrix.errors import FormatError, MismatchError
from imatrix.quantizing import refine, refine_crew, refine_state
from imatrix.quantizing.refine_jobs import Inputs
from imatrix.quantizing.run import quantize
from tests import models

QUICK = {"refine": True, "ctx_size": 64, "chunks": 10, "threads": 1}
FIXTURE = Path(__file__).with_name("refining-1")


def interrupt(model, output, after, **options):
    """Ctrl-C when window number `after` has been encoded, and not yet saved."""
    save, saved = refine_state.save, []

    def saving(folder, state):
        if len(saved) == after:
            raise KeyboardInterrupt
        saved.append(state)
        save(folder, state)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(refine_state, "save", saving)
        quantize(model, output, "Q4_0", **QUICK | options)
    return saved


@pytest.fixture(scope="module")
def stopped(dense_model, text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    interrupt(dense_model, folder / "out", 2, files=text_file)
    return folder


@pytest.fixture
def output(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "copy") / "out"


def test_a_resumed_run_gives_the_same_bytes_and_encodes_only_the_rest(
    dense_model, text_file, output, tmp_path, monkeypatch
):
    assert not output.exists()
    finished = refine_state.load(output.with_suffix(".checkpoint")).outcomes.keys()
    whole = quantize(dense_model, tmp_path / "whole", "Q4_0", files=text_file, **QUICK)
    names, encode = [], refine.Refining._encode

    def watching(self, state, jobs):
        names.extend(conversion.source.name for job in jobs for conversion in job.conversions)
        encode(self, state, jobs)

    monkeypatch.setattr(refine.Refining, "_encode", watching)
    options = QUICK | {"resume": True, "threads": 2}
    resumed = quantize(dense_model, output, "Q4_0", files=text_file, **options)
    assert output.read_bytes() == (tmp_path / "whole").read_bytes()
    assert finished and sorted([*names, *finished]) == sorted(t.name for t in whole.tensors)
    assert resumed.refinement.refined == whole.refinement.refined
    assert list(output.parent.iterdir()) == [output]


def test_the_inputs_of_layers_that_run_twice_wait_on_disk_and_all_count(
    zoo, text_file, tmp_path, monkeypatch
):
    model, options = zoo["hrm_text-dense"], {"files": text_file, "chunks": 2}
    monkeypatch.setattr(refine_crew, "FEWEST_WINDOWS", 2)
    quantize(model, tmp_path / "whole", "Q4_0", **QUICK | options)
    assert interrupt(model, tmp_path / "out", 1, **options)[-1].waiting
    seen, encode = {}, refine.Refining._encode

    def watching(self, state, jobs):
        seen.update({job.conversions[0].source.name: job.inputs for job in jobs if job.inputs})
        encode(self, state, jobs)

    monkeypatch.setattr(refine.Refining, "_encode", watching)
    quantize(model, tmp_path / "out", "Q4_0", resume=True, **QUICK | options)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "whole").read_bytes()
    matrix = imatrix.collect(model, text_file, ctx_size=64, chunks=2, process_output=True)
    assert max(inputs.counts[0] for inputs in seen.values()) > 2 * 64
    for name, inputs in seen.items():
        assert inputs.counts == matrix[name].counts
        np.testing.assert_allclose(inputs.products[0].diagonal(), matrix[name].squares[0], 0.02)


def test_a_killed_command_goes_on_with_resume(cli, text_file, tmp_path):
    model, state = models.dense(tmp_path / "m", layers=6), tmp_path / "out.checkpoint/refining.json"
    command = ["quantize", model, "--type", "Q4_K_M", "--refine", "-f", text_file, "-c", 64]
    command += ["--chunks", 4, "-t", 1, "--resume", "-o"]
    words = [sys.executable, "-m", "imatrix", *map(str, command), tmp_path / "out"]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
        while not state.exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert "Resuming after" in cli(*command, tmp_path / "out").stderr
    cli(*command, tmp_path / "whole", check=True)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "whole").read_bytes()
    assert not state.parent.exists()


@pytest.mark.parametrize(
    ("kind", "options", "difference"),
    [
        ("Q5_0", {}, "--type Q4_0, and this one has --type Q5_0"),
        ("Q4_0", {"chunks": 9}, "--chunks 10, and this one has --chunks 9"),
        ("Q4_0", {"tensor_type": "attn_q=q8_0"}, "no --tensor-type, and this one has"),
        ("Q4_0", {"files": ()}, "another text"),
    ],
)
def test_another_run_is_not_resumed(dense_model, text_file, output, kind, options, difference):
    before = sorted(output.parent.rglob("*"))
    with pytest.raises(MismatchError, match=difference):
        quantize(dense_model, output, kind, resume=True, **QUICK | {"files": text_file} | options)
    assert sorted(output.parent.rglob("*")) == before


def test_other_texts_of_the_same_name_are_told_by_their_tokens(dense_model, tmp_path):
    interrupt(dense_model, tmp_path / "out", 1, texts=["one " * 50])
    with pytest.raises(MismatchError, match="another tokenized text"):
        quantize(dense_model, tmp_path / "out", "Q4_0", texts=["two " * 50], resume=True, **QUICK)


def test_a_checkpoint_outlives_a_new_run_until_that_has_saved_its_own(dense_model, output, caplog):
    before = {path: path.read_bytes() for path in output.parent.glob("*/*")}
    interrupt(dense_model, output, 0)
    assert "holds an unfinished run" in caplog.text and "--resume goes on" not in caplog.text
    assert {path: path.read_bytes() for path in output.parent.glob("*/*")} == before


def test_version_1_can_be_read():
    state = refine_state.load(FIXTURE)
    assert (state.cut, state.left_out) == (41, {3: "blk.0.ffn_down.weight"})
    assert state.outcomes["blk.0.ffn_up_exps.weight"] == {"it saw too few rows": 2}
    inputs = Inputs(np.ones((1, 2, 2), np.float32), np.ones((1, 2)), np.ones(1, np.int64))
    refine_state.add_inputs(FIXTURE, state.waiting["blk.1.attn_q.weight"], inputs)
    assert [array.tolist() for array in inputs] == [[[[5, 3], [3, 10]]], [[5, 10]], [8]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "of version 2"),
        ({"carry": "../refining.json"}, "damaged"),
        ({"sizes": {}}, "damaged"),
        ({"parts": ["part-ffffffffffffffff"]}, "damaged"),
        ({"cut": "41"}, "damaged"),
        ({"outcomes": []}, "damaged"),
        ({"identity": None}, "damaged"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path, change, message):
    path = shutil.copytree(FIXTURE, tmp_path / "copy") / "refining.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(FormatError, match=f"{message}.*start afresh"):
        refine_state.load(path.parent)


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURE.iterdir()))
def test_a_checkpoint_with_a_file_cut_off_is_refused(tmp_path, name):
    path = shutil.copytree(FIXTURE, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(FormatError, match="damaged"):
        refine_state.load(path.parent)

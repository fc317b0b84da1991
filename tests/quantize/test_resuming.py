import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import imatrix
from imatrix.errors import MismatchError, OutputError
from imatrix.formats.model import read_model
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.workflows.quantize import quantize
from tests.quantize.test_refine import QUICK, watch_inputs, watch_jobs
from tests.support import random_models as models
from tests.support.runs import flip_a_bit, saved_state


def interrupt(model, output, after, **options):
    """Ctrl-C when window number `after` has been encoded, and not yet saved."""
    save, saved = Checkpoint.save, []

    def saving(self):
        if len(saved) == after:
            raise KeyboardInterrupt
        saved.append(self)
        save(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", saving)
        quantize(model, output, "Q4_0", **QUICK | options)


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
    finished = saved_state(output).notes["outcomes"].keys()
    whole = quantize(dense_model, tmp_path / "whole", "Q4_0", files=text_file, **QUICK)
    jobs = watch_jobs(monkeypatch)
    options = QUICK | {"resume": True, "threads": 2}
    resumed = quantize(dense_model, output, "Q4_0", files=text_file, **options)
    assert output.read_bytes() == (tmp_path / "whole").read_bytes()
    names = [conversion.source.name for job in jobs for conversion in job.conversions]
    assert finished and sorted([*names, *finished]) == sorted(t.name for t in whole.tensors)
    assert resumed.refinement.refined == whole.refinement.refined
    assert list(output.parent.iterdir()) == [output]


def test_the_inputs_of_layers_that_run_twice_wait_on_disk_and_all_count(
    zoo, text_file, tmp_path, monkeypatch
):
    model, options = zoo["hrm_text-dense"], {"files": text_file, "chunks": 2}
    quantize(model, tmp_path / "whole", "Q4_0", **QUICK | options)
    interrupt(model, tmp_path / "out", 3, **options)
    assert any(role.startswith("rows") for role in saved_state(tmp_path / "out").files)
    seen = watch_inputs(monkeypatch)
    quantize(model, tmp_path / "out", "Q4_0", resume=True, **QUICK | options)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "whole").read_bytes()
    matrix = imatrix.collect(model, text_file, ctx_size=64, chunks=2, process_output=True)
    assert max(counts[0] for _, counts, _ in seen.values()) > 2 * 64
    for name, (_, counts, _) in seen.items():
        assert counts == matrix[name].counts.tolist()


def test_a_killed_command_goes_on_with_resume(cli, text_file, tmp_path):
    model, state = models.dense(tmp_path / "m", layers=6), tmp_path / "out.checkpoint/state.json"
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
        quantize(dense_model, output, kind, **QUICK | {"files": text_file} | options)
    assert sorted(output.parent.rglob("*")) == before


def test_other_texts_of_the_same_name_are_told_by_their_tokens(dense_model, tmp_path):
    interrupt(dense_model, tmp_path / "out", 1, texts=["one " * 50])
    with pytest.raises(MismatchError, match=r"another .*text"):
        quantize(dense_model, tmp_path / "out", "Q4_0", texts=["two " * 50], resume=True, **QUICK)


def test_a_checkpoint_outlives_a_new_run_until_that_has_saved_its_own(dense_model, output, caplog):
    before = {path: path.read_bytes() for path in output.parent.glob("*/*")}
    interrupt(dense_model, output, 0, resume=False)
    assert "goes on" not in caplog.text
    assert {path: path.read_bytes() for path in output.parent.glob("*/*")} == before


@pytest.mark.parametrize("damaged", ["carry", "quantized carry", "tensor", "header"])
def test_what_is_damaged_is_made_again(dense_model, text_file, output, monkeypatch, damaged):
    state, folder = saved_state(output), Path(f"{output}.checkpoint")
    part, done = folder / state.files["part 0"], state.notes["outcomes"].keys()
    if damaged == "tensor":
        flip_a_bit(part, read_model(part).tensors[min(done)].offset + 7)
    elif damaged == "header":
        flip_a_bit(part, 100)
    else:
        flip_a_bit(folder / state.files.get(damaged, state.pending.carry))
    jobs = watch_jobs(monkeypatch)
    quantize(dense_model, output, "Q4_0", files=text_file, **QUICK)
    encoded = {conversion.source.name for job in jobs for conversion in job.conversions}
    assert encoded.isdisjoint(done) == ("carry" in damaged)
    quantize(dense_model, whole := output.with_name("whole"), "Q4_0", files=text_file, **QUICK)
    assert output.read_bytes() == whole.read_bytes()


def test_a_finished_run_is_not_done_again_but_any_other_is(cli, dense_model, text_file, tmp_path):
    output, options = tmp_path / "out", QUICK | {"files": text_file, "resume": True, "chunks": 2}

    def is_done_again(model=dense_model, **changes):
        before = output.stat().st_mtime_ns
        quantize(model, output, "Q4_0", **options | changes)
        return output.stat().st_mtime_ns != before

    quantize(dense_model, output, "Q4_0", **options)
    assert not is_done_again()
    flags = "--type", "Q4_0", "--refine", "--resume", "-f", text_file, "-c", 64, "--chunks", 2
    assert f"Kept {output}" in cli("quantize", dense_model, "-o", output, *flags).stdout
    assert is_done_again(chunks=3)
    assert is_done_again()
    assert is_done_again(models.dense(tmp_path / "other", seed=1))


@pytest.mark.parametrize("links", [True, False])
def test_the_checkpoint_stays_until_the_output_is_in_its_place(
    dense_model, text_file, output, tmp_path, monkeypatch, links
):
    replace, options = Path.replace, QUICK | {"files": text_file, "resume": True}

    def refusing(self, target):
        if target == output or (not links and target.name.startswith("part-")):
            raise PermissionError(1, "Operation not permitted")
        return replace(self, target)

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", refusing)
    with monkeypatch.context() as patch, pytest.raises(OutputError, match="not permitted"):
        patch.setattr(Path, "replace", refusing)
        quantize(dense_model, output, "Q4_0", **options)
    jobs = watch_jobs(monkeypatch)
    quantize(dense_model, output, "Q4_0", **options)
    assert not any(job.rounding for job in jobs)
    quantize(dense_model, tmp_path / "whole", "Q4_0", **options)
    assert output.read_bytes() == (tmp_path / "whole").read_bytes()

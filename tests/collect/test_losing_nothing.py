"""Signals, kills, NaN and full disks, on real runs."""

import contextlib
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import imatrix
from imatrix.errors import OutputError
from imatrix.formats.model import read_model
from imatrix.pipeline import drivers
from imatrix.pipeline.checkpoint import SHARE_OF_TIME, Checkpoint
from imatrix.pipeline.session import Session
from imatrix.stages.collect import saver
from tests.support import random_models as models
from tests.support.runs import (
    QUICK,
    QUICK_FLAGS,
    assert_same,
    chunked_text,
    flip_a_bit,
    poison,
    saved_state,
    smallest_budget,
)
from tests.workers.test_process import still_running

CHUNKS = 240


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return chunked_text(tmp_path_factory.mktemp("text") / "text.txt", [], CHUNKS)


@pytest.fixture(scope="module")
def unbroken(moe_model, text):
    return imatrix.collect(moe_model, text, **QUICK)


@contextlib.contextmanager
def running(model, text, output, *flags):
    """The command, once it has saved something new. Gives it, and its workers."""
    state = Path(f"{output}.checkpoint", "state.json")

    def version():
        return state.exists() and state.stat().st_mtime_ns

    before = version()
    command = [sys.executable, "-m", "imatrix", "collect", "-m", model, "-f", text, "-o", output]
    command += [*QUICK_FLAGS, "--workers", "2", "--output-frequency", "1", "--json", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            while version() == before and run.poll() is None:
                time.sleep(0.002)
            while "--max-memory" not in flags and not output.exists() and run.poll() is None:
                time.sleep(0.002)
            yield run, psutil.Process(run.pid).children()
        finally:
            run.kill()


def assert_whole_chunks(output):
    found = imatrix.load(output)
    assert 0 < found.chunk_count < CHUNKS
    for entry in found.values():
        assert entry.counts.sum() == found.chunk_count * 64 * (2 if entry.has_experts else 1)
    return found.chunk_count


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 143)]
)
def test_a_signal_saves_the_finished_chunks(number, status, moe_model, text, unbroken, tmp_path):
    output = tmp_path / "out.gguf"
    with running(moe_model, text, output) as (run, workers):
        run.send_signal(number)
        stdout, stderr = run.communicate()
    assert (run.returncode, len(workers)) == (status, 2)
    assert not still_running(workers, patience=0)
    assert "Traceback" not in stderr
    assert "the same command goes on" in stderr
    summary = json.loads(stdout)
    assert (summary["stopped"], summary["chunks"]) == ("signal", assert_whole_chunks(output))
    assert_same(imatrix.collect(moe_model, text, output=output, **QUICK), unbroken, 1e-12)
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


@pytest.mark.parametrize("gap", [0, 0.0004, 0.002, 0.01])
def test_more_signals_neither_skip_the_last_save_nor_hang(gap, moe_model, text, tmp_path):
    output = tmp_path / "out.gguf"
    with running(moe_model, text, output) as (run, _):
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGHUP):
            run.send_signal(number)
            time.sleep(gap)
        stdout, stderr = run.communicate(timeout=120)
    assert (run.returncode, "Traceback" in stderr) == (143, False)
    saved = saved_state(output).total.taken
    assert json.loads(stdout)["chunks"] == assert_whole_chunks(output) == saved
    assert imatrix.load(output).metadata["run"]["stopped"] == "signal"


def test_a_second_run_on_one_output_is_refused_and_harms_nothing(
    moe_model, text, unbroken, tmp_path
):
    output = tmp_path / "out.gguf"
    with running(moe_model, text, output) as (run, _):
        run.send_signal(signal.SIGSTOP)
        for second in (
            lambda: imatrix.collect(moe_model, text, output=output, **QUICK),
            lambda: imatrix.quantize(moe_model, output, "Q4_0", refine=True),
            lambda: imatrix.quantize(moe_model, output, "Q4_0"),
        ):
            with pytest.raises(OutputError, match="being written by another run"):
                second()
        run.send_signal(signal.SIGCONT)
        run.communicate()
    assert_same(imatrix.load(output), unbroken)


@pytest.mark.parametrize("name", ["notes.txt", "state.npz", "state.json", "part-1"])
def test_a_strangers_files_in_the_checkpoints_place_stay(name, dense_model, tmp_path):
    (theirs := tmp_path / "out.checkpoint" / name).parent.mkdir()
    theirs.write_text("mine")
    refusal = pytest.raises(imatrix.FormatError, match=r"another program's.*move")
    with refusal if name.startswith("state") else contextlib.nullcontext():
        imatrix.collect(dense_model, chunks=2, output=tmp_path / "out", output_frequency=1, **QUICK)
    assert [(path, path.read_text()) for path in theirs.parent.iterdir()] == [(theirs, "mine")]


def test_a_signal_does_not_wait_for_a_chunk_that_never_ends(moe_model, text, tmp_path):
    with running(moe_model, text, tmp_path / "out.gguf") as (run, workers):
        for worker in workers:
            worker.suspend()
        run.send_signal(signal.SIGINT)
        run.communicate(timeout=120)
    assert run.returncode == 130
    assert not still_running(workers, patience=0)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("seed", [1, 2])
def test_kills_at_random_moments_lose_nothing(seed, streamed, moe_model, text, unbroken, tmp_path):
    moments, output = random.Random(seed), tmp_path / "out.gguf"
    budget = smallest_budget(moe_model, text, **QUICK, workers=2) if streamed else None
    flags = ["--resume", *(["--max-memory", budget] if streamed else [])]
    for _ in range(2):
        with running(moe_model, text, output, *flags) as (run, workers):
            time.sleep(moments.uniform(0, 0.15))
            run.kill()
        assert not still_running(workers)
        state = saved_state(output)
        if streamed:
            assert state.pending.cut > 0
        else:
            assert assert_whole_chunks(output) <= state.total.taken
    options = QUICK | {"output": output, "resume": True, "max_memory": budget, "workers": 2}
    assert_same(imatrix.collect(moe_model, text, **options), unbroken, 1e-12)
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


def test_a_worker_that_dies_is_an_error_with_the_chunks_saved(moe_model, text, tmp_path):
    with running(moe_model, text, tmp_path / "out.gguf") as (run, workers):
        workers[1].kill()
        _, stderr = run.communicate(timeout=120)
    assert run.returncode == 1
    assert stderr.splitlines()[-1].startswith(f"error: While running {moe_model}, the engine's")
    assert_whole_chunks(tmp_path / "out.gguf")
    assert not still_running(workers, patience=0)


@pytest.fixture(scope="module")
def interrupted(moe_model, text, tmp_path_factory):
    output = tmp_path_factory.mktemp("interrupted") / "out.gguf"
    with running(moe_model, text, output) as (run, _):
        run.send_signal(signal.SIGINT)
        run.communicate()
    return output.parent


@pytest.fixture
def unfinished(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "run") / "out.gguf"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ctx_size": 32}, "--ctx-size 64, and this one has --ctx-size 32"),
        ({"chunks": 1}, "no --chunks, and this one has --chunks 1"),
        ({"matmul": "blas"}, "--matmul ggml"),
        ({"process_output": True}, "--process-output"),
        ({"flash_attn": "off"}, "--flash-attn off"),
    ],
)
def test_another_setting_is_refused_by_name(change, words, moe_model, text, unfinished):
    with pytest.raises(imatrix.MismatchError, match=words):
        imatrix.collect(moe_model, text, output=unfinished, resume=True, **QUICK | change)


def test_another_model_or_text_is_refused(moe_model, text, unfinished, tmp_path):
    options = QUICK | {"output": unfinished, "resume": True}
    with pytest.raises(imatrix.MismatchError, match="another model"):
        imatrix.collect(models.moe(tmp_path / "m.gguf", seed=1), text, **options)
    with pytest.raises(imatrix.MismatchError, match="another text"):
        imatrix.collect(moe_model, chunked_text(tmp_path / "text.txt", [0], CHUNKS), **options)


def test_a_model_that_differs_in_one_bit_is_another(text, tmp_path):
    first = models.dense(tmp_path / "first.gguf", weight_type="F16")
    second = shutil.copy(first, tmp_path / "second.gguf")
    flip_a_bit(second, read_model(first).tensors["blk.1.attn_k.weight"].offset + 2)
    options = QUICK | {"output": tmp_path / "out.gguf", "resume": True}
    with pytest.raises(ConnectionError):
        imatrix.collect(first, texts=failing_texts(1), **options)
    with pytest.raises(imatrix.MismatchError, match="another model"):
        imatrix.collect(second, texts=failing_texts(1), **options)


def test_a_run_resumes_once_its_bad_record_is_mended(dense_model, tmp_path):
    # Padded, since a fault near a file's start is refused before the run.
    lines = [json.dumps({"text": f"Document {n}, in short."}) + " " * 50_000 for n in range(400)]
    text, output = tmp_path / "text.jsonl", tmp_path / "out.gguf"
    text.write_text("\n".join([*lines[:380], '{"text": "cut', *lines[380:]]))

    with pytest.raises(imatrix.TextError, match="line 381"):
        imatrix.collect(dense_model, text, output=output, **QUICK)
    assert saved_state(output).total.taken > 0
    text.write_text("\n".join(lines))
    resumed = imatrix.collect(dense_model, text, output=output, resume=True, **QUICK)
    assert_same(resumed, imatrix.collect(dense_model, text, **QUICK), 1e-12)


def test_an_unfinished_file_says_so_wherever_it_goes(cli, moe_model, text, tmp_path, caplog):
    output = tmp_path / "out.gguf"
    with running(moe_model, text, output, "--shard", "1/1") as (run, _):
        run.kill()
    merged = cli("merge", output, "-o", tmp_path / "merged.gguf", "--json")
    assert "shard 1/1 is unfinished" in json.loads(merged.stdout)["missing_shards"][0]
    for file in (output, tmp_path / "merged.gguf"):
        for done in (
            cli("inspect", file),
            cli("check", file, "-m", moe_model, "--type", "Q4_0"),
            cli("quantize", moe_model, "--type", "Q4_0", "--imatrix", file, "--dry-run"),
        ):
            assert "is unfinished after" in done.stdout + done.stderr, done.args


def failing_texts(count):
    yield from (
        f"Document {n}, and then some more words to fill a chunk." * 9 for n in range(count)
    )
    raise ConnectionError("The caller's own source broke.")


def test_texts_from_a_program_are_compared_by_their_tokens(dense_model, tmp_path):
    options = QUICK | {"output": tmp_path / "out.gguf", "resume": True, "chunks": 30}
    with pytest.raises(ConnectionError):
        imatrix.collect(dense_model, texts=failing_texts(2), **options)
    with pytest.raises(imatrix.MismatchError, match="another text"):
        imatrix.collect(dense_model, texts=["Something else. " * 200], **options)
    resumed = imatrix.collect(dense_model, texts=failing_texts(99), **options)
    assert_same(resumed, imatrix.collect(dense_model, texts=failing_texts(99), chunks=30, **QUICK))


def test_a_run_that_adds_to_its_own_output_resumes(dense_model, tmp_path):
    output = tmp_path / "out.gguf"
    imatrix.collect(dense_model, chunks=2, output=output, **QUICK)
    options = QUICK | {"output": output, "in_file": output, "resume": True, "chunks": 30}
    with pytest.raises(ConnectionError):
        imatrix.collect(dense_model, texts=failing_texts(2), **options)
    for _ in range(2):
        assert imatrix.collect(dense_model, texts=failing_texts(99), **options).chunk_count == 32


def test_a_run_that_adds_to_its_own_output_may_be_run_again(dense_model, tmp_path):
    output = tmp_path / "out.gguf"
    imatrix.collect(dense_model, chunks=20, output=output, **QUICK)
    original = output.read_bytes()
    options = QUICK | {"output": output, "in_file": output, "chunks": 30, "output_frequency": 1}
    with pytest.raises(ConnectionError):
        imatrix.collect(dense_model, texts=failing_texts(2), **options)
    assert output.read_bytes() == original
    assert imatrix.collect(dense_model, texts=failing_texts(99), **options).chunk_count == 50


def test_a_larger_limit_goes_on_from_a_finished_run(dense_model, text, tmp_path, caplog):
    caplog.set_level("INFO")
    options = QUICK | {"output": tmp_path / "out.gguf", "resume": True, "ppl": True}
    imatrix.collect(dense_model, text, chunks=3, **options)
    found = imatrix.collect(dense_model, text, chunks=7, **options)
    assert "Resuming after the 3 chunks" in caplog.text
    whole = imatrix.collect(dense_model, text, chunks=7, ppl=True, **QUICK)
    assert_same(found, whole)
    for key in ("tokens", "perplexity", "digest"):
        assert found.metadata["run"][key] == pytest.approx(whole.metadata["run"][key])


def test_another_limit_goes_on_from_a_checkpoint(moe_model, text, unbroken, unfinished, caplog):
    caplog.set_level("INFO")
    found = imatrix.collect(moe_model, text, output=unfinished, resume=True, chunks=999, **QUICK)
    assert "Resuming after" in caplog.text
    assert_same(found, unbroken, 1e-12)


def test_resuming_a_finished_run_does_nothing(dense_model, text, tmp_path):
    options = QUICK | {"output": tmp_path / "out.gguf", "resume": True}
    imatrix.collect(dense_model, text, chunks=3, **options)
    before = options["output"].stat()
    assert imatrix.collect(dense_model, text, chunks=3, **options).chunk_count == 3
    assert options["output"].stat().st_ino == before.st_ino
    assert imatrix.collect(dense_model, text, chunks=4, **options).chunk_count == 4


def test_another_runs_work_stays_until_the_user_drops_it(moe_model, text, unfinished):
    taken, options = saved_state(unfinished).total.taken, QUICK | {"chunks": 1}
    with pytest.raises(imatrix.MismatchError, match="add --no-resume"):
        imatrix.collect(moe_model, text, output=unfinished, **options)
    assert saved_state(unfinished).total.taken == taken
    found = imatrix.collect(moe_model, text, output=unfinished, resume=False, **options)
    assert found.chunk_count == 1 and list(unfinished.parent.iterdir()) == [unfinished]


def test_the_checkpoint_holds_float64_and_no_pickle(unfinished):
    [sums] = unfinished.parent.glob("*/sums-*")
    with np.load(sums, allow_pickle=False) as state:
        assert {str(state[key].dtype) for key in state} == {"float64", "int64"}


@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_checkpoint_is_mended_or_begun_again(seed, unfinished):
    chance, good = random.Random(seed), saved_state(unfinished)
    path = chance.choice(sorted(unfinished.parent.glob("*/*")))
    if seed % 4:
        flip_a_bit(path, chance.randrange(path.stat().st_size))
    else:
        path.write_bytes(path.read_bytes()[: seed * 99])
    found = saved_state(unfinished)
    if path.name.startswith("sums"):
        assert not found.total.taken
    else:
        assert_same(found.total.matrix, good.total.matrix, 1e-300)


def test_a_model_that_is_replaced_stops_the_run_with_the_good_saved(moe_model, text, tmp_path):
    model, output = shutil.copy(moe_model, tmp_path), tmp_path / "out.gguf"
    other = models.moe(tmp_path / "other.gguf", seed=1)

    def replace(report):
        if report.done >= 5 * 64 and other.exists():
            other.replace(model)

    with pytest.raises(imatrix.ModelError, match="changed while it was in use"):
        imatrix.collect(model, text, output=output, progress=replace, **QUICK)
    assert imatrix.load(output).chunk_count == 4


@pytest.mark.parametrize("resume", [None, True])
@pytest.mark.parametrize("name", ["out.gguf", "out.dat"])
def test_a_retry_loop_counts_no_chunk_twice(dense_model, text, tmp_path, name, resume):
    output = tmp_path / name
    imatrix.collect(dense_model, chunks=2, output=output, **QUICK)
    options = QUICK | {"output": output, "in_file": output, "chunks": 3, "resume": resume}
    if name == "out.dat":
        imatrix.collect(dense_model, text, **options | {"resume": None})
    for _ in range(2):
        refused = pytest.raises(imatrix.OptionError, match="twice")
        with refused if name == "out.dat" else contextlib.nullcontext():
            imatrix.collect(dense_model, text, **options)
    assert imatrix.load(output).chunk_count == 5


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "m.gguf", alter=poison, add_bos=False)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_non_finite_chunk_is_left_out_whole_and_named(streamed, poisoned, tmp_path, caplog):
    text = chunked_text(tmp_path / "text.txt", [1, 4], 6)
    budget = smallest_budget(poisoned, text, **QUICK) if streamed else None
    found = imatrix.collect(poisoned, text, max_memory=budget, **QUICK)
    for number in (1, 4):
        assert f"Chunk {number} is left out: the input of blk.1.ffn_gate.weight" in caplog.text
    good = "".join(text.read_text()[64 * n : 64 * n + 64] for n in (0, 2, 3, 5))
    assert_same(found, imatrix.collect(poisoned, texts=[good], **QUICK), 1e-12)


def test_tasks_of_several_chunks_give_the_same_sums(poisoned, tmp_path, monkeypatch):
    text, sizes = chunked_text(tmp_path / "text.txt", [21, 22, 30], 40), []
    single, run = imatrix.collect(poisoned, text, **QUICK), Session.run

    def watch(self, tasks):
        return run(self, (sizes.append(len(task.chunks)) or task for task in tasks))

    monkeypatch.setattr(Session, "run", watch)
    monkeypatch.setattr(drivers, "_SMALL_SUMS", 0)
    monkeypatch.setattr(drivers, "_TRANSFER_RATE", 1)
    batched = imatrix.collect(poisoned, text, **QUICK)
    assert (sum(sizes), max(sizes) > 4, batched.chunk_count) == (40, True, 37)
    assert_same(batched, single, 1e-12)
    assert batched.metadata["run"]["error"] == pytest.approx(single.metadata["run"]["error"])


@pytest.mark.parametrize("streamed", [False, True])
def test_persistent_nan_stops_the_run_with_the_good_saved(streamed, poisoned, tmp_path):
    text = chunked_text(tmp_path / "text.txt", range(2, 30), 30)
    budget = smallest_budget(poisoned, text, **QUICK) if streamed else None
    with pytest.raises(imatrix.ModelError, match=r"in a row.*blk\.1\.ffn_gate.*BF16"):
        imatrix.collect(poisoned, text, output=tmp_path / "out.gguf", max_memory=budget, **QUICK)
    assert imatrix.load(tmp_path / "out.gguf").chunk_count == 2


def test_nothing_is_written_if_every_chunk_is_bad(poisoned, tmp_path):
    text = chunked_text(tmp_path / "text.txt", [0, 1], 2)
    with pytest.raises(imatrix.ModelError, match="every chunk"):
        imatrix.collect(poisoned, text, output=tmp_path / "out.gguf", **QUICK)
    assert list(tmp_path.iterdir()) == [text]


@pytest.fixture
def full_disk(tmp_path, monkeypatch):
    """Saving to `disk` fails as often as the test says. The temporary folder has room."""
    disk, save, failures = tmp_path / "disk", imatrix.Imatrix.save, []
    disk.mkdir()

    def limited(self, path, output_format=None):
        if Path(path).parent == disk and failures and failures.pop():
            raise OutputError(f"{path} cannot be written: No space left on device.")
        save(self, path, output_format)

    monkeypatch.setattr(imatrix.Imatrix, "save", limited)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return disk / "out.gguf", failures


def test_a_run_outlasts_a_disk_that_is_full_for_a_while(full_disk, dense_model, text, caplog):
    output, failures = full_disk
    failures.append(True)
    imatrix.collect(dense_model, text, chunks=12, output=output, **QUICK)
    assert "The run goes on" in caplog.text
    assert imatrix.load(output).chunk_count == 12


def test_a_last_save_that_fails_goes_elsewhere(full_disk, dense_model, text, tmp_path):
    output, failures = full_disk
    imatrix.collect(dense_model, text, chunks=1, output=output, **QUICK)
    failures.append(True)
    with pytest.raises(OutputError, match=r"No space left.*safe in .*imatrix-rescued-"):
        imatrix.collect(dense_model, text, chunks=3, output=output, **QUICK)
    assert imatrix.load(output).chunk_count == 1
    assert imatrix.load(next(tmp_path.glob("imatrix-rescued-*/out.gguf"))).chunk_count == 3
    assert saved_state(output).total.taken == 3


def test_a_write_that_the_system_cuts_off_keeps_the_last_good_file(
    cli, dense_model, text, tmp_path
):
    resource = pytest.importorskip("resource")
    output = tmp_path / "out.gguf"
    imatrix.collect(dense_model, text, chunks=1, output=output, **QUICK)
    good = output.read_bytes()
    done = cli(
        *("collect", "-m", dense_model, "-f", text, "-o", output, "--chunks", 2, *QUICK_FLAGS),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2,) * 2),
    )
    assert done.returncode == 1
    assert "cannot be written" in done.stderr.splitlines()[-1]
    assert output.read_bytes() == good


def test_saving_keeps_to_its_share_of_the_time(dense_model, text, tmp_path, monkeypatch):
    """On a clock by which a chunk takes 10 s and a save 1 s, only every fifth chunk is saved."""
    saved, now, if_due = [], [0.0], saver.Saver.if_due

    def slow_save(self):
        saved.append(self.state.total.taken)
        now[0] += 1

    def after_a_chunk(self):
        now[0] += 10
        if_due(self)

    monkeypatch.setattr("imatrix.pipeline.checkpoint.SHARE_OF_TIME", SHARE_OF_TIME)
    monkeypatch.setattr(
        "imatrix.pipeline.checkpoint.time", type("Clock", (), {"monotonic": lambda: now[0]})
    )
    monkeypatch.setattr(Checkpoint, "save", slow_save)
    monkeypatch.setattr(saver.Saver, "if_due", after_a_chunk)
    imatrix.collect(
        dense_model, text, chunks=12, output=tmp_path / "o", output_frequency=1, **QUICK
    )
    assert saved == [1, 6, 11]


def test_save_frequency_keeps_copies(dense_model, text, tmp_path):
    imatrix.collect(
        dense_model, text, chunks=5, output=tmp_path / "o.dat", save_frequency=2, **QUICK
    )
    found = {path.name: imatrix.load(path) for path in tmp_path.iterdir()}
    counts = {name: (each.format, each.chunk_count) for name, each in found.items()}
    assert counts == {"o.dat": ("dat", 5), "o.dat.at_2": ("dat", 2), "o.dat.at_4": ("dat", 4)}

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
from imatrix.collection import checkpoint, crew, saving
from imatrix.errors import OutputError
from tests import models
from tests.collection.runs import (
    QUICK,
    QUICK_FLAGS,
    assert_same,
    chunked_text,
    poison,
    smallest_budget,
)
from tests.engine.test_process import still_running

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
    state = checkpoint.folder_for(output) / checkpoint.STATE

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


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_finished_chunks(number, status, moe_model, text, unbroken, tmp_path):
    output = tmp_path / "out.gguf"
    with running(moe_model, text, output) as (run, workers):
        run.send_signal(number)
        stdout, stderr = run.communicate()
    assert (run.returncode, len(workers)) == (status, 2)
    assert not still_running(workers, patience=0)
    assert "Traceback" not in stderr
    assert "--resume" in stderr
    summary = json.loads(stdout)
    assert (summary["stopped"], summary["chunks"]) == ("signal", assert_whole_chunks(output))
    assert_same(
        imatrix.collect(moe_model, text, output=output, resume=True, **QUICK), unbroken, 1e-12
    )
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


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
        state = checkpoint.load(checkpoint.folder_for(output))
        if streamed:
            assert state.pending.cut > 0
        else:
            assert assert_whole_chunks(output) <= state.tally.taken
    options = QUICK | {"output": output, "resume": True, "max_memory": budget, "workers": 2}
    assert_same(imatrix.collect(moe_model, text, **options), unbroken, 1e-12)
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


def test_a_worker_that_dies_is_an_error_with_the_chunks_saved(moe_model, text, tmp_path):
    with running(moe_model, text, tmp_path / "out.gguf") as (run, workers):
        workers[1].kill()
        _, stderr = run.communicate(timeout=120)
    assert run.returncode == 1
    assert stderr.splitlines()[-1].startswith("error: the engine's process was killed")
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
        ({"chunks": 100}, "no --chunks, and this one has --chunks 100"),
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
        imatrix.collect(moe_model, chunked_text(tmp_path / "text.txt", [200], CHUNKS), **options)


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


def test_resuming_a_finished_run_does_nothing(dense_model, text, tmp_path):
    options = QUICK | {"output": tmp_path / "out.gguf", "resume": True}
    imatrix.collect(dense_model, text, chunks=3, **options)
    before = options["output"].stat()
    assert imatrix.collect(dense_model, text, chunks=3, **options).chunk_count == 3
    assert options["output"].stat().st_ino == before.st_ino
    assert imatrix.collect(dense_model, text, chunks=4, **options).chunk_count == 4


def test_starting_afresh_over_an_unfinished_run_warns(moe_model, text, unfinished, caplog):
    assert imatrix.collect(moe_model, text, output=unfinished, chunks=1, **QUICK).chunk_count == 1
    assert "holds an unfinished run" in caplog.text


def test_the_checkpoint_holds_float64_and_no_pickle(unfinished):
    with np.load(checkpoint.folder_for(unfinished) / checkpoint.STATE, allow_pickle=False) as state:
        assert {str(state[key].dtype) for key in state} == {"uint8", "float64", "int64"}


@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_checkpoint_is_refused_or_unharmed(seed, unfinished):
    folder, chance = checkpoint.folder_for(unfinished), random.Random(seed)
    good, data = checkpoint.load(folder), bytearray((folder / checkpoint.STATE).read_bytes())
    if seed % 4:
        data[chance.choice([chance.randrange(len(data)), -chance.randrange(3000)])] ^= 0x55
    (folder / checkpoint.STATE).write_bytes(data if seed % 4 else data[: seed * 999])
    try:
        found = checkpoint.load(folder)
    except imatrix.FormatError as refusal:
        assert "damaged checkpoint" in str(refusal)
    else:
        assert all(entry.sums is not None for entry in found.tally.matrix.values())
        assert_same(found.tally.matrix, good.tally.matrix, 1e-300)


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
    single, run = imatrix.collect(poisoned, text, **QUICK), crew.Crew.run

    def watch(self, tasks):
        return run(self, (sizes.append(len(task.chunks)) or task for task in tasks))

    monkeypatch.setattr(crew.Crew, "run", watch)
    monkeypatch.setattr(crew, "_SMALL_SUMS", 0)
    monkeypatch.setattr(crew, "_TRANSFER_RATE", 1)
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
    assert checkpoint.load(checkpoint.folder_for(output)).tally.taken == 3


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
    saved, now, if_due = [], [0.0], saving.Saver.if_due

    def slow_save(folder, state):
        saved.append(state.tally.taken)
        now[0] += 1

    def after_a_chunk(self):
        now[0] += 10
        if_due(self)

    monkeypatch.setattr(saving, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(checkpoint, "save", slow_save)
    monkeypatch.setattr(saving.Saver, "if_due", after_a_chunk)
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

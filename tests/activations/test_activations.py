"""Other architectures are in tests/collect/test_architectures.py."""

import itertools
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import gguf
import numpy as np
import psutil
import pytest

import imatrix
import tests.support.rpc
from imatrix.pipeline.sender import BATCH_BYTES
from imatrix.stages.activations.relay import Relay
from tests.support import random_models as models
from tests.support.rows import assert_sums_equal, count_placed
from tests.support.runs import POISON, QUICK, chunked_text, poison, smallest_budget

rpc_server = tests.support.rpc.rpc_server


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Three chunks, of which the first two have their first 23 tokens in common."""
    path = chunked_text(tmp_path_factory.mktemp("text") / "alike.txt", [], 3)
    text = path.read_text()
    path.write_text(f"{text[:23]}A{text[24:64]}{text[:23]}B{text[88:]}")
    return path


def workers():
    return [p for p in psutil.Process().children() if "imatrix.workers" in " ".join(p.cmdline())]


def check(model, text, **options):
    batches = list(imatrix.activations(model, text, **QUICK | options))
    collected = imatrix.collect(model, text, **QUICK | options)
    assert_sums_equal(batches, collected)
    return batches, collected


def test_rows_are_those_of_their_token_under_each_weights_name(dense_model, alike):
    batches = list(imatrix.activations(dense_model, alike, from_chunk=1, **QUICK))
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(dense_model).tensors}
    text = alike.read_bytes()
    first = [batch for batch in batches if batch.name.startswith("blk.0.attn_")][:3]
    assert {batch.name[11] for batch in first} == {"q", "k", "v"}
    for batch in first:
        assert batch.token.tolist() == [models.BOS, *text[64:127]]
        assert batch.position.tolist() == list(range(64))
        assert set(batch.chunk) == {1} and set(batch.matrix) == {0}
        x = weights["token_embd.weight"][batch.token]
        x *= weights["blk.0.attn_norm.weight"] / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
        np.testing.assert_allclose(batch.rows, x, 1e-5)
        assert batch.rows.dtype == np.float32 and batch.rows.flags.owndata
        batch.rows[:] = batch.token[:] = 0  # Which must not reach the next.


@pytest.mark.parametrize("how", ["whole", "in steps", "in windows", "two workers"])
def test_experts_and_heads_sum_to_collects_and_have_their_positions(mla_model, alike, how):
    options = {"chunks": 2, "process_output": True}
    if how == "in steps":
        options["ubatch_size"] = 20
    elif how == "in windows":
        options["max_memory"] = smallest_budget(mla_model, alike, **QUICK | options)
    elif how == "two workers":
        options["workers"] = 2
    batches, collected = check(mla_model, alike, **options)
    batches.sort(key=lambda batch: list(collected).index(batch.name))
    assert count_placed(batches) == len(collected)


def test_a_view_with_gaps_is_copied_by_its_strides(alike, tmp_path):
    batches, collected = check(models.mamba(tmp_path / "mamba.gguf"), alike, chunks=2)
    assert count_placed(batches) == len(collected)


@pytest.mark.parametrize("head", [False, True])
def test_two_chunks_in_a_batch_come_back_from_a_device(mla_model, alike, rpc_server, caplog, head):
    on_device = {"rpc": rpc_server, "device": "RPC0", "ubatch_size": 128}
    batches, collected = check(mla_model, alike, chunks=2, process_output=head, **on_device)
    assert count_placed(batches) == len(collected)
    assert "A batch holds one chunk" not in caplog.text


def test_a_large_input_comes_in_parts_and_a_filter_leaves_out_the_rest(tmp_path, text_file):
    model = models.moe(tmp_path / "moe.gguf", layers=1, used=8)
    options = QUICK | {"ctx_size": 1024, "shard": "2/2", "chunks": 2}
    batches = list(imatrix.activations(model, text_file, filter=["0.*_up", "attn_v"], **options))
    names = ["blk.0.attn_v.weight", *["blk.0.ffn_up_exps.weight"] * 2]
    assert [batch.name for batch in batches] == names
    assert max(batch.rows.nbytes for batch in batches) == BATCH_BYTES
    for batch in batches[1:]:
        assert set(batch.chunk) == {1}
        assert batch.position.tolist() == list(range(1024)) * 4
    assert [set(batch.matrix) for batch in batches[1:]] == [{0, 1, 2, 3}, {4, 5, 6, 7}]


def test_rows_that_are_not_finite_are_shown(tmp_path):
    model = models.dense(tmp_path / "poisoned.gguf", alter=poison)
    text = chunked_text(tmp_path / "text.txt", [1], 3)
    found = []
    for batch in imatrix.activations(model, text, filter="blk.1.ffn_down", **QUICK):
        bad = ~np.isfinite(batch.rows).all(axis=1)
        found += zip(batch.chunk[bad], batch.position[bad], batch.token[bad], strict=True)
    assert found == [(1, 21, ord(POISON))]  # The text begins with a BOS token.


@pytest.mark.parametrize("how", ["break", "exception", "never read"])
def test_leaving_ends_the_engine_and_changes_no_signal(dense_model, text_file, how):
    before = workers(), threading.active_count()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    def read():
        for _ in imatrix.activations(dense_model, text_file, **QUICK):
            assert len(workers()) == len(before[0]) + 1
            assert [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)] == handlers
            if how == "break":
                break
            raise KeyError

    if how == "exception":
        with pytest.raises(KeyError):
            read()
    elif how == "break":
        read()
    else:
        imatrix.activations(dense_model, text_file, **QUICK)
    assert workers() == before[0] and threading.active_count() <= before[1]


def test_a_program_may_end_in_the_middle(dense_model, text_file):
    program = (
        "import imatrix, sys\n"
        f"batches = imatrix.activations(*sys.argv[1:], **{QUICK})\n"
        "print(next(batches).name)"
    )
    command = [sys.executable, "-c", program, dense_model, text_file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "blk.0.attn_q.weight\n", "")


def test_the_engine_waits_for_a_slow_reader_and_its_death_is_an_error(
    dense_model, text_file, monkeypatch
):
    offered = []
    offer = Relay.offer
    monkeypatch.setattr(Relay, "offer", lambda *both: (offered.append(1), offer(*both)))
    others = workers()
    batches = imatrix.activations(dense_model, text_file, **QUICK)
    next(batches)
    time.sleep(0.5)
    assert len(offered) <= 4
    [worker] = set(workers()) - set(others)
    worker.kill()
    with pytest.raises(imatrix.EngineError, match=r"While running .* was killed"):
        list(batches)


def test_texts_are_read_on_the_callers_thread_and_only_as_far_as_needed(dense_model):
    database = sqlite3.connect(":memory:")  # It refuses every other thread.
    asked = itertools.count()
    texts = (database.execute("select hex(zeroblob(1000 + ?))", [n]).fetchone()[0] for n in asked)
    reports = []
    options = QUICK | {"filter": "blk.0.attn_q", "progress": reports.append}
    batches = imatrix.activations(dense_model, texts=texts, chunks=100, **options)
    assert [batch.chunk[0] for batch in batches] == list(range(100))
    assert reports[-1][1:3] == (6400, 6400)
    assert next(asked) < 1000
    database.close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"output": "a.gguf"}, "no option 'output', which collect has"),
        ({"chunks": 0}, "--chunks takes"),
        ({"filter": 3}, "--filter takes"),
        ({"filter": ["attn_q", "atn_k"]}, "no weight that matches 'atn_k'"),
        ({"sums": "device"}, "sums nothing"),
        ({"files": "missing.txt"}, "missing.txt"),
        ({"texts": ["short"]}, "tokens"),
        ({"max_memory": "1M"}, "smallest --max-memory"),
    ],
)
def test_what_cannot_work_is_refused_by_the_call(dense_model, options, words):
    before = workers()
    with pytest.raises(imatrix.ImatrixError, match=words):
        imatrix.activations(dense_model, **QUICK | options)
    assert workers() == before


def test_a_filter_for_the_head_needs_process_output(tmp_path, text_file):
    model = models.dense(tmp_path / "tied.gguf", layers=1, tied=True)
    with pytest.raises(imatrix.OptionError, match="add process_output=True"):
        imatrix.activations(model, text_file, filter="token_embd", **QUICK)

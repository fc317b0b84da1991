"""Whole runs on real models, against llama.cpp's own tools."""

import json
import logging
import os
import re
import subprocess
import sys
import threading

import gguf
import numpy as np
import pytest

import imatrix
from imatrix.formats.model import read_model
from imatrix.options.run import RunOptions
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.worker import Worker
from tests.support import random_models as models
from tests.support.runs import QUICK, QUICK_FLAGS, assert_same, distances

PEER_FLAGS = ("-c", 64, "-b", 64, "-t", 1)


@pytest.fixture(scope="module")
def plain(moe_model, text_file):
    return imatrix.collect(moe_model, text_file, chunks=6, **QUICK)


@pytest.mark.parametrize("model", ["dense_model", "moe_model", "mla_model"])
def test_ggml_reproduces_llama_imatrix(model, request, text_file, peer, tmp_path):
    model = request.getfixturevalue(model)
    flags = "--chunks", 3, "--from-chunk", 2, "--process-output"
    theirs = peer.collect(model, text_file, tmp_path / "peer.gguf", *PEER_FLAGS, *flags)
    ours = imatrix.collect(model, text_file, chunks=3, from_chunk=2, process_output=True, **QUICK)
    assert_same(ours, imatrix.load(theirs), 1e-5)


def test_smollm2_agrees_with_llama_imatrix_and_quantizes(smollm2, text_file, peer, tmp_path):
    flags = "-c", 128, "-b", 128, "--chunks", 2
    theirs = imatrix.load(peer.collect(smollm2, text_file, tmp_path / "peer.gguf", *flags))
    options = {"ctx_size": 128, "chunks": 2}
    assert_same(imatrix.collect(smollm2, text_file, matmul="ggml", **options), theirs, 1e-4)
    fast = imatrix.collect(smollm2, text_file, output=tmp_path / "ours.gguf", **options)
    assert np.median(distances(fast, theirs)) < 2e-3
    assert max(distances(fast, theirs)) < 3e-2
    done = peer.run(
        "quantize", "--imatrix", tmp_path / "ours.gguf", smollm2, tmp_path / "q", "Q4_0"
    )
    assert "loaded 210 importance matrix entries" in done.stdout + done.stderr


@pytest.mark.parametrize("matmul", ["blas", "kernel"])
@pytest.mark.parametrize("threads", [1, 3])
def test_our_matmuls_give_the_engines_sums(matmul, threads, mla_model, text_file):
    options = QUICK | {"chunks": 2, "workers": 1, "threads": threads}
    found = imatrix.collect(mla_model, text_file, **options | {"matmul": matmul})
    assert set(found.metadata["settings"]["chosen"]["matmul"].values()) == {matmul}
    assert_same(found, imatrix.collect(mla_model, text_file, **options), 1e-3)


def test_workers_do_not_change_a_bit(plain, moe_model, text_file):
    divided = imatrix.collect(moe_model, text_file, chunks=6, **QUICK | {"workers": 3})
    assert all((divided[name].squares == plain[name].squares).all() for name in plain)


def test_a_chunk_run_in_steps_gives_the_same_sums(plain, moe_model, text_file):
    stepped = imatrix.collect(moe_model, text_file, chunks=6, ubatch_size=24, **QUICK)
    assert_same(stepped, plain, 2e-3)  # Short steps take another attention kernel.


def test_merged_shards_equal_one_run(plain, moe_model, text_file, caplog):
    shards = [
        imatrix.collect(moe_model, text_file, chunks=6, shard=f"{i}/4", **QUICK)
        for i in (1, 2, 3, 4)
    ]
    assert [shard.chunk_count for shard in shards] == [2, 2, 1, 1]
    assert_same(imatrix.merge(shards), plain, 1e-12)
    assert "incomplete" not in caplog.text
    imatrix.merge(shards[:3])
    assert "incomplete" in caplog.text
    with pytest.raises(imatrix.ImatrixError, match="shard"):
        imatrix.merge([*shards, shards[1]])


def test_in_file_is_added_to_the_result(plain, moe_model, text_file, tmp_path):
    output = tmp_path / "out.gguf"
    imatrix.collect(moe_model, text_file, chunks=2, output=output, **QUICK)
    imatrix.collect(
        moe_model, text_file, from_chunk=2, chunks=4, in_file=output, output=output, **QUICK
    )
    assert_same(imatrix.load(output), plain)


def test_a_split_model_gives_the_same_sums(plain, moe_model, text_file, peer, tmp_path):
    peer.run("split", "--split-max-tensors", 7, moe_model, tmp_path / "part")
    parts = sorted(tmp_path.glob("part-*"))
    assert len(parts) > 2
    assert_same(imatrix.collect(parts[0], text_file, chunks=6, **QUICK), plain, 1e-12)


@pytest.mark.parametrize("name", ["out.gguf", "out.dat"])
def test_llama_cpp_takes_both_formats(name, cli, mla_model, text_file, peer, tmp_path):
    output = tmp_path / name
    done = cli(
        "collect", "-m", mla_model, "-f", text_file, "-o", output, "--chunks", 3, *QUICK_FLAGS
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"holds \d+ entries from 3 chunks \(192 tokens", done.stdout)
    assert "experts seen" in done.stdout
    assert "experts seen" in done.stderr
    assert output.read_bytes().startswith(b"GGUF") == name.endswith("gguf")
    assert os.listdir(tmp_path) == [name]  # noqa: PTH208
    peer.run("quantize", "--imatrix", output, mla_model, tmp_path / "q.gguf", "Q2_K_S")
    flags = *PEER_FLAGS, "--chunks", 3, "--in-file", output
    doubled = imatrix.load(peer.collect(mla_model, text_file, tmp_path / "both.gguf", *flags))
    assert doubled["blk.0.attn_q_a.weight"].counts.tolist() == [2 * 192]


def test_json_has_the_perplexity_that_llama_cpp_finds(cli, dense_model, text_file, peer, tmp_path):
    flags = "-f", text_file, "-o", tmp_path / "out.gguf", "--chunks", 4
    done = cli("collect", "-m", dense_model, *flags, *QUICK_FLAGS, "--ppl", "--json")
    summary = json.loads(done.stdout)
    expected = peer.measure_perplexity(dense_model, text_file, "--chunks", 4, *PEER_FLAGS)
    assert summary["perplexity"] == pytest.approx(expected, 2e-3)
    assert [summary[key] for key in ("entries", "chunks", "tokens")] == [14, 4, 256]
    assert summary["stopped"] == "limit"
    assert "llama_" not in done.stderr


def test_verbose_shows_the_engines_log(cli, dense_model, tmp_path):
    flags = "-o", tmp_path / "out.gguf", "--chunks", 1, "--verbose"
    assert "llama_model_loader" in cli("collect", "-m", dense_model, *flags, *QUICK_FLAGS).stderr


def test_the_file_names_its_model_and_no_directory(moe_model, text_file, tmp_path):
    imatrix.collect(moe_model, text_file, chunks=1, output=tmp_path / "out.gguf", **QUICK)
    found = imatrix.load(tmp_path / "out.gguf")
    assert found.datasets == ["text.txt"]
    assert found.metadata["model"]["name"] == "tiny llama"
    assert found.metadata["settings"]["ctx_size"] == 64
    assert os.fsencode(tmp_path.parent.name) not in (tmp_path / "out.gguf").read_bytes()


def test_entries_that_share_an_input_share_no_memory(plain):
    q, k = plain["blk.0.attn_q.weight"], plain["blk.0.attn_k.weight"]
    assert (q.squares == k.squares).all()
    assert not np.shares_memory(q.squares, k.squares)


def test_tied_embeddings_get_an_entry_only_when_asked(text_file, tmp_path):
    model = models.dense(tmp_path / "tied.gguf", tied=True)
    assert "token_embd.weight" not in imatrix.collect(model, text_file, chunks=1, ppl=True, **QUICK)
    asked = imatrix.collect(model, text_file, chunks=1, process_output=True, **QUICK)
    assert asked["token_embd.weight"].counts.tolist() == [64]


def test_the_first_layers_input_is_the_normed_embedding(dense_model):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(dense_model).tensors}
    with imatrix.Collector(dense_model, **QUICK) as collector:
        collector.add_tokens(tokens := np.arange(64))
        entry = collector.result()["blk.0.attn_q.weight"]
    tokens[0] = read_model(dense_model).metadata["tokenizer.ggml.bos_token_id"]
    x = tensors["token_embd.weight"][tokens].astype(float)
    x *= tensors["blk.0.attn_norm.weight"] / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5)
    assert entry.squares[0] == pytest.approx((x**2).sum(0), 1e-5)
    assert entry.sums[0] == pytest.approx(x.sum(0), abs=1e-4)


def test_a_huge_vocabulary_costs_no_logits(tmp_path):
    model = models.dense(tmp_path / "m.gguf", vocabulary_size=50_000, tied=True, weight_type="F16")
    logits = 512 * 50_000 * 4
    surveys = [
        Worker().survey(ModelSpec(read_model(model), RunOptions(), logits=ppl).setup)
        for ppl in (False, True)
    ]
    assert surveys[0].buffers < logits / 10
    assert surveys[1].buffers > logits


def test_all_zero_activations_are_reported(text_file, tmp_path, caplog):
    def silence(tensors):
        tensors["blk.1.ffn_up.weight"][:] = 0

    imatrix.collect(models.dense(tmp_path / "m.gguf", alter=silence), text_file, chunks=1, **QUICK)
    assert "Every activation was zero at the input of blk.1.ffn_down.weight;" in caplog.text


def test_a_default_chunk_size_above_the_models_limit_is_lowered(text_file, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    model = models.dense(tmp_path / "m.gguf", context_length=96)
    assert imatrix.collect(model, text_file, chunks=1, threads=1).chunk_size == 96
    assert "Using chunks of 96 tokens" in caplog.text


def test_collecting_works_from_a_thread_with_a_small_stack(plain, moe_model, text_file):
    results = []
    before = threading.stack_size(512 * 1024)
    try:
        thread = threading.Thread(
            target=lambda: results.append(imatrix.collect(moe_model, text_file, chunks=6, **QUICK))
        )
        thread.start()
        thread.join()
    finally:
        threading.stack_size(before)
    assert_same(results[0], plain, 1e-12)


def test_the_library_is_silent_and_leaves_its_caller_alone(dense_model, tmp_path):
    (tmp_path / "unguarded.py").write_text(
        """
import os, signal, sys, imatrix
state = lambda: (dict(os.environ), [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))])
before = state()
texts = (f"Sentence number {n}." for n in range(40))
assert imatrix.collect(sys.argv[1], texts=texts, ctx_size=64).chunk_count > 5
assert state() == before and "llama_cpp" not in sys.modules
"""
    )
    command = [sys.executable, "-X", "dev", "unguarded.py", dense_model]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_dat_in_file_counts_in_chunks_of_this_runs_size(plain, moe_model, text_file, tmp_path):
    imatrix.collect(moe_model, text_file, chunks=2, output=tmp_path / "old.dat", **QUICK)
    options = QUICK | {"from_chunk": 2, "chunks": 4, "in_file": tmp_path / "old.dat"}
    found, name = imatrix.collect(moe_model, text_file, **options), "blk.1.attn_q.weight"
    assert found[name].counts.tolist() == [6 * 64]
    np.testing.assert_allclose(found[name].importance, plain[name].importance, 1e-5)


def test_the_summary_counts_the_tokens_of_an_in_file_too(cli, dense_model, tmp_path):
    imatrix.collect(dense_model, chunks=15, output=tmp_path / "old.gguf", **QUICK)
    flags = "--in-file", tmp_path / "old.gguf", "-o", tmp_path / "new.gguf", "--chunks", 2
    done = cli("collect", "-m", dense_model, *flags, *QUICK_FLAGS)
    assert "17 chunks (1,088 tokens)" in done.stdout


def test_shards_of_other_texts_belong_to_other_runs(cli, dense_model, tmp_path):
    def from_a_program(text):
        return imatrix.collect(dense_model, texts=[text * 99], shard="1/2", **QUICK)

    def from_a_pipe(text):
        flags = "-f", "-", "-o", tmp_path / "out.gguf", "--shard", "1/2", *QUICK_FLAGS
        cli("collect", "-m", dense_model, *flags, input=text * 99, check=True)
        return imatrix.load(tmp_path / "out.gguf")

    for make in (from_a_program, from_a_pipe):
        first, again, other = (make(text).metadata["shard"]["run"] for text in ("a ", "a ", "b "))
        assert first == again != other


def test_a_perplexity_that_is_no_number_is_not_passed_over(text_file, tmp_path, caplog):
    model = models.dense(tmp_path / "m.gguf", alter=lambda t: t["output.weight"][3].fill(np.nan))
    found = imatrix.collect(model, text_file, chunks=1, ppl=True, **QUICK)
    assert found.metadata["run"]["perplexity"] is None
    assert "--ppl has no result" in caplog.text


def test_gpu_options_without_a_gpu_are_not_passed_over(dense_model, caplog):
    caplog.set_level(logging.INFO)
    imatrix.collect(dense_model, chunks=1, cpu_moe=True, **QUICK)
    assert "Running on the CPU" in caplog.text


def test_files_is_a_keyword_and_progress_may_be_a_function(plain, moe_model, text_file):
    reports = []
    found = imatrix.collect(moe_model, files=text_file, chunks=6, progress=reports.append, **QUICK)
    assert_same(found, plain, 1e-12)
    assert reports[-1] == imatrix.ProgressReport("Collecting", 6 * 64, 6 * 64, "tok")


def test_an_output_may_have_the_longest_name(dense_model, tmp_path):
    output = tmp_path / ("n" * 250 + ".gguf")
    imatrix.collect(dense_model, chunks=2, output=output, output_frequency=1, **QUICK)
    assert list(tmp_path.iterdir()) == [output]


def test_texts_are_read_only_as_far_as_needed(dense_model):
    texts = (f"Document {n} has enough words in it to fill most of a chunk." for n in range(1000))
    imatrix.collect(dense_model, texts=texts, chunks=2, **QUICK)
    assert len(list(texts)) > 990

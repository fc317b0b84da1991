import json
import math
import re
import shutil
import statistics
from dataclasses import replace

import numpy as np
import pytest

from imatrix.errors import MismatchError, ModelError, OptionError, OutputError, TextError
from imatrix.evaluation.run import evaluate
from imatrix.formats.imatrices import load
from imatrix.quantizing.run import quantize
from scripts import random_models as models
from scripts.compare_quantizing import perplexity_log as logged

SMALL = {"ctx_size": 64, "chunks": 5, "threads": 1}


def perplexity_in(log):
    return float(re.search(r"Final estimate: PPL = (\S+)", log)[1])


@pytest.fixture(scope="module")
def quantized(peer, dense_model, tmp_path_factory):
    """A coarse model and a fine one."""
    paths = [tmp_path_factory.mktemp("model") / f"{kind}.gguf" for kind in ("Q4_0", "Q8_0")]
    for path in paths:
        peer.run("quantize", dense_model, path, path.stem)
    return paths


@pytest.fixture(scope="module")
def result(dense_model, quantized, text_file):
    return evaluate(dense_model, *quantized, files=text_file, **SMALL)


@pytest.mark.parametrize("size", [128, 101])
def test_the_figures_are_llama_perplexitys(dense_model, quantized, text_file, tmp_path, size):
    ours = evaluate(dense_model, quantized[0], files=text_file, ctx_size=size, chunks=4, threads=1)
    options = "-t", 1, "-c", size, "-b", size, "--kl-divergence-base", tmp_path / "logits"
    base = logged("Final estimate", "-m", dense_model, "-f", text_file, "--chunks", 4, *options)
    log = logged("Same top p:", "-m", quantized[0], *options, "--kl-divergence")

    def theirs(label):
        return float(re.search(label + r" *: +(\S+)", log)[1])

    [score] = ours.models
    assert ours.base.perplexity == pytest.approx(perplexity_in(base), rel=1e-4)
    assert score.perplexity == pytest.approx(theirs(r"Mean PPL\(Q\)"), rel=1e-4)
    assert score.kld == pytest.approx(theirs("Mean +KLD"), rel=2e-3)
    assert score.kld_p99 == pytest.approx(theirs(r"99\.0% +KLD"), rel=0.02)
    assert score.same_top == pytest.approx(theirs("Same top p") / 100, abs=1e-4)
    assert score.bytes == quantized[0].stat().st_size


def test_errors_are_by_chunk_and_differences_are_paired(dense_model, quantized):
    # With BOS before it, each of these texts is exactly one chunk.
    texts = [(words * 9)[:63] for words in ("The quick fox. ", "1 + 2 = 3; ", "<a href='x'>")]
    options = {"texts": texts, "ctx_size": 64, "chunks": 1, "threads": 1}
    alone = [evaluate(dense_model, *quantized, **options, from_chunk=i) for i in range(3)]
    whole = evaluate(dense_model, *quantized, texts=iter(texts), ctx_size=64, threads=1)
    coarse = [each.models[0].kld for each in alone]
    paired = [each.models[1].kld - each.models[0].kld for each in alone]
    assert whole.models[0].kld_error == pytest.approx(statistics.stdev(coarse) / math.sqrt(3))
    [difference] = whole.differences
    assert difference.kld == pytest.approx(statistics.mean(paired))
    assert difference.kld_error == pytest.approx(statistics.stdev(paired) / math.sqrt(3))
    assert alone[0].models[0].kld_error is None
    assert alone[0].differences[0].within_noise


def test_a_clear_difference_is_beyond_the_noise(result):
    assert result.differences[0].kld < 0
    assert not result.differences[0].within_noise


def test_a_model_does_not_differ_from_itself(dense_model, text_file):
    same = evaluate(dense_model, dense_model, dense_model, files=text_file, **SMALL)
    assert same.models[0].kld < 1e-6
    assert (same.models[0].same_top, same.models[0].perplexity) == (1, same.base.perplexity)
    assert same.differences[0].within_noise


def test_rounds_change_no_figure_and_leave_no_file(
    result, dense_model, quantized, text_file, tmp_path
):
    two_chunks = 2 * 31 * 512 * 2
    scratch = {"scratch_dir": tmp_path, "scratch_bytes": two_chunks}
    in_rounds = evaluate(dense_model, *quantized, files=text_file, **SMALL, **scratch)
    assert replace(in_rounds, seconds=0) == replace(result, seconds=0)
    assert (result.chunks, result.tokens) == (5, 5 * 31)
    assert not list(tmp_path.iterdir())


def test_chunks_side_by_side_change_no_figure(result, dense_model, quantized, text_file):
    shared = evaluate(dense_model, *quantized, files=text_file, **SMALL | {"threads": 2})
    assert replace(shared, seconds=0) == replace(result, seconds=0)


def test_a_recurrent_model_starts_each_chunk_afresh(zoo, text_file):
    model = zoo["mamba-dense"]
    ours = evaluate(model, model, files=text_file, **SMALL)
    log = logged(
        "Final estimate", "-m", model, "-f", text_file, "-t", 1, "-c", 64, "-b", 64, "--chunks", 5
    )
    assert ours.base.perplexity == pytest.approx(perplexity_in(log), rel=1e-5)
    assert ours.models[0].kld < 1e-6


def test_another_vocabulary_is_refused_even_at_the_same_size(dense_model, text_file, tmp_path):
    tokens = models._tokenizer(512)["token_list"]
    tokens[65], tokens[66] = tokens[66], tokens[65]
    swapped = models.dense(tmp_path / "swapped.gguf", settings={"token_list": tokens})
    larger = models.dense(tmp_path / "larger.gguf", vocabulary_size=544)
    for other in (swapped, larger):
        with pytest.raises(MismatchError, match=f"{other.name} has another vocabulary"):
            evaluate(dense_model, dense_model, other, files=text_file)


@pytest.mark.parametrize("name", ["minilm", "t5"])
def test_a_model_that_predicts_no_next_token_is_refused(request, text_file, name):
    model = request.getfixturevalue(name)
    with pytest.raises(ModelError, match="no next token"):
        evaluate(model, model, files=text_file, **SMALL)


def test_only_the_calibration_text_draws_a_warning(
    peer, peer_imatrix, dense_model, text_file, tmp_path, caplog
):
    theirs, ours = tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
    peer.run("quantize", "--imatrix", peer_imatrix(dense_model), dense_model, theirs, "Q4_0")
    matrix = load(peer_imatrix(dense_model))
    matrix.datasets.insert(0, "é" * 100)  # Too long for a key's value, and not the one that counts.
    quantize(dense_model, ours, "Q4_0", imatrix=matrix)

    evaluate(dense_model, theirs, ours, files=shutil.copy(text_file, tmp_path / "new.txt"), **SMALL)
    assert "calibration" not in caplog.text
    evaluate(dense_model, theirs, ours, files=text_file, **SMALL)
    for model in (theirs, ours):
        assert f"{model} records {text_file.name} as its calibration text" in caplog.text


def test_a_broken_model_has_no_figures_and_spoils_no_others(
    cli, result, dense_model, quantized, text_file, tmp_path
):
    def spoil(tensors):
        tensors["output.weight"][7, 7] = np.nan

    broken = models.dense(tmp_path / "nan.gguf", alter=spoil)
    arguments = "evaluate", dense_model, broken, quantized[0], "-f", text_file, "-t", 1, "-c", 64
    done = cli(*arguments, "--chunks", 5, "--json")
    first, second = json.loads(done.stdout)["models"]
    assert first["kld"] is first["perplexity"] is None
    assert second["kld"] == result.models[0].kld
    assert "nan.gguf predicts NaN" in done.stderr
    assert re.search(r"nan\.gguf +\S+ MB( +-){4}", cli(*arguments, "--chunks", 1).stdout)
    with pytest.raises(ModelError, match="cannot be the base"):
        evaluate(broken, dense_model, files=text_file, **SMALL)


def test_the_default_chunk_is_lowered_to_the_models_limit(text_file, tmp_path):
    short = models.dense(tmp_path / "short.gguf", context_length=96)
    assert evaluate(short, short, files=text_file, chunks=1).chunk_size == 96


def test_a_chunk_longer_than_the_table_of_positions_is_refused(gpt2, text_file):
    with pytest.raises(OptionError, match="positions for only 1024 tokens"):
        evaluate(gpt2, gpt2, files=text_file, ctx_size=2048)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, OptionError, "no text"),
        ({"texts": ["Too short."]}, TextError, "too few"),
        ({"texts": ["x"], "chunks": 0}, OptionError, "--chunks"),
        ({"texts": ["x"], "ctx_size": 2}, OptionError, "--ctx-size"),
        ({"texts": ["x"], "chunk": 2}, OptionError, "no option 'chunk';"),
        ({"texts": ["x"], "shard": "1/2"}, OptionError, "which collect has"),
        ({"texts": ["x" * 600], "from_chunk": 1}, TextError, "--from-chunk"),
        ({"texts": ["x"], "html": "no/such/page.html"}, OutputError, "folder"),
        ({"texts": ["x"], "scratch_dir": "no/such"}, OutputError, "--scratch-dir"),
    ],
)
def test_a_faulty_request_is_refused(dense_model, options, error, message):
    with pytest.raises(error, match=message):
        evaluate(dense_model, dense_model, **options)


def test_the_command_ranks_the_models_and_writes_a_page(
    cli, result, dense_model, quantized, text_file, tmp_path
):
    page = tmp_path / "page.html"
    options = "-f", text_file, "-t", 1, "-c", 64, "--chunks", 5, "--html", page, "-ngl", 0
    done = cli("evaluate", dense_model, *quantized, *options)
    assert re.search(r"Q8_0.gguf diverges less than \S+Q4_0.gguf .* beyond the noise", done.stdout)
    for shown in (done.stdout, page.read_text(encoding="utf-8")):
        assert f"{result.models[0].kld:.4g}" in shown


def test_the_figures_are_printed_though_the_page_fails_in_the_end(
    cli, result, dense_model, quantized, text_file, tmp_path
):
    resource = pytest.importorskip("resource")
    options = "-f", text_file, "-t", 1, "-c", 64, "--chunks", 5, "--html", tmp_path / "page.html"
    done = cli(
        *("evaluate", dense_model, *quantized, *options),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
    )
    assert (done.returncode, "page.html cannot be written" in done.stderr) == (1, True)
    assert f"{result.models[0].kld:.4g}" in done.stdout and "Wrote" not in done.stdout

import json
import math
import re
import shutil
import statistics
from dataclasses import replace

import numpy as np
import pytest

from imatrix.errors import MismatchError, ModelError, OptionError, OutputError, TextError
from imatrix.formats.imatrices import load
from imatrix.stages.evaluate.run import evaluate
from imatrix.workflows.quantize import quantize
from tests.evaluate.results import SMALL
from tests.support import random_models as models
from tests.support.llama_tools import perplexity_log as logged
from tests.support.text import DATA


def perplexity_in(log):
    return float(re.search(r"Final estimate: PPL = (\S+)", log)[1])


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


def test_a_model_does_not_differ_from_itself(dense_model, text_file):
    same = evaluate(dense_model, dense_model, dense_model, files=text_file, **SMALL)
    assert same.models[0].kld < 1e-6
    assert (same.models[0].same_top, same.models[0].perplexity) == (1, same.base.perplexity)
    assert same.differences[0].within_noise


def test_rounds_change_no_figure_and_leave_no_file(
    result, dense_model, quantized, text_file, tmp_path
):
    two_chunks = 2 * 31 * 1100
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
            evaluate(dense_model, other, files=text_file, on_score=pytest.fail)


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
    assert done.returncode == 1 and "nan.gguf predicts NaN" in done.stderr
    assert re.search(r"nan\.gguf +\S+ MB( +-){4}", done.stderr)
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
        ({"csv": "same", "markdown": "same"}, OutputError, "two outputs"),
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
def test_a_faulty_request_is_refused(dense_model, options, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        evaluate(dense_model, dense_model, **options)


def test_the_command_ranks_the_models_and_writes_a_page(
    cli, result, dense_model, quantized, text_file, tmp_path
):
    page, table, chart = (tmp_path / name for name in ("page.html", "table.md", "chart.svg"))
    options = "-f", text_file, "-t", 1, "-c", 64, "--chunks", 5, "-ngl", 0
    options += "--html", page, "--markdown", table, "--svg", chart
    done = cli("evaluate", dense_model, *quantized, *options)
    assert re.search(r"Q8_0.gguf diverges less than \S+Q4_0.gguf .* beyond the noise", done.stdout)
    for shown in (done.stdout, *(path.read_text("utf-8") for path in (page, table, chart))):
        assert f"{result.models[0].kld:.4g}" in shown


def test_the_figures_are_printed_though_the_page_fails_in_the_end(
    cli, result, saved, quantized, tmp_path
):
    resource = pytest.importorskip("resource")
    options = "--html", tmp_path / "page.html", "--csv", tmp_path / "table.csv"
    done = cli(
        *("evaluate", saved, quantized[0], "-t", 1, *options),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
    )
    assert (done.returncode, "page.html cannot be written" in done.stderr) == (1, True)
    assert f"{result.models[0].kld:.4g}" in done.stdout and "Wrote" not in done.stdout
    assert repr(result.models[0].kld) in (tmp_path / "table.csv").read_text()


def test_a_model_alone_gives_its_perplexity(peer, quantized):
    alone = evaluate(quantized[0], files=DATA / "evaluation.txt", cache_type_k="q4_0", **SMALL)
    options = "-t", 1, "-c", 64, "-b", 64, "--chunks", 5, "-ctk", "q4_0"
    theirs = peer.measure_perplexity(quantized[0], DATA / "evaluation.txt", *options)
    assert alone.base.perplexity == pytest.approx(theirs, rel=1e-5)
    assert (alone.models, alone.texts) == ([], ["evaluation.txt"])


def test_each_source_has_the_figures_that_it_has_alone(dense_model, quantized, tmp_path):
    paths = [tmp_path / folder / "test.txt" for folder in ("prose", "sums")]
    for path, text in zip(paths, ("The quick fox. " * 14, "1 + 2 = 3; " * 7), strict=True):
        path.parent.mkdir()
        path.write_text(text)
    options = {"ctx_size": 64, "threads": 1}
    [both] = evaluate(dense_model, quantized[0], files=paths, **options).models
    [sums] = evaluate(dense_model, quantized[0], files=paths[1], **options).models
    assert [(s.source, s.chunks) for s in both.sources] == [("test.txt", 3), ("test.txt (2)", 1)]
    assert replace(both.sources[1], source=None) == replace(sums, sources=[])
    assert both.kld == pytest.approx((3 * both.sources[0].kld + sums.kld) / 4)


def test_a_text_past_the_limit_is_refused_from_its_start(dense_model, tmp_path):
    with (huge := tmp_path / "huge.txt").open("w") as file:
        file.write("Some words. " * 200_000)
        file.truncate(1 << 30)
    with pytest.raises(TextError, match="give --chunks 131072"):
        evaluate(dense_model, files=huge)


def test_a_model_is_not_overwritten_by_an_output(dense_model, quantized):
    with pytest.raises(OutputError, match="would be lost"):
        evaluate(dense_model, save_base=quantized[0])


def test_our_kernels_give_the_base_the_engines_predictions(text_file, tmp_path):
    model = models.moe(tmp_path / "moe.gguf", weight_type="F16", layers=2, experts=2, used=2)
    twin = models.moe(
        tmp_path / "twin.gguf", weight_type="F16", experts=2, used=2, settings={"name": "twin"}
    )
    found = evaluate(model, twin, model, files=text_file, matmul="narrow", ubatch_size=24, **SMALL)
    by_the_engine, as_the_base = found.models
    assert as_the_base.perplexity == found.base.perplexity != by_the_engine.perplexity
    assert as_the_base.kld < 1e-6 and by_the_engine.kld < 1e-4


def test_a_model_that_reads_text_otherwise_than_its_base_is_refused(dense_model, tmp_path):
    other = tmp_path / "other.gguf"
    quantize(dense_model, other, "COPY", override_kv={"tokenizer.ggml.add_bos_token": False})
    with pytest.raises(MismatchError, match=r"other\.gguf reads text with no BOS"):
        evaluate(dense_model, other, **SMALL)


def test_a_model_that_does_not_fit_is_scored_in_windows(dense_model, quantized, text_file, caplog):
    caplog.set_level("INFO")
    options = SMALL | {"files": text_file}
    with pytest.raises(OptionError, match="smallest --max-memory") as refusal:
        evaluate(dense_model, dense_model, max_memory="1M", **options)
    least = re.search(r"works is (\w+)", str(refusal.value))[1]
    whole = evaluate(dense_model, quantized[0], **options)
    assert "does not fit" not in caplog.text
    streamed = evaluate(dense_model, quantized[0], max_memory=least, **options)
    assert "does not fit" in caplog.text
    assert streamed.base.perplexity == pytest.approx(whole.base.perplexity, rel=1e-6)
    # Weights that are not repacked are multiplied in another order.
    assert streamed.models[0].kld == pytest.approx(whole.models[0].kld, rel=0.02)

"""A chunk whose logits take several steps."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies as st

from imatrix.engine import logit_steps
from imatrix.errors import OptionError
from imatrix.stages.evaluate.run import evaluate
from tests.support import random_models as models
from tests.support.llama_tools import perplexity_figures, perplexity_log as logged

SIZE = 1101  # Its second half is more than one step, even of a small vocabulary.


@settings(max_examples=100)
@given(st.integers(3, 3000), st.floats(0, 1), st.sampled_from([16, 512]), st.integers(1, 600))
def test_the_steps_cover_the_chunk_and_none_has_too_many_logits(size, place, rows, batch):
    first = int(place * (size - 1))
    batches = logit_steps.batches(size, first, rows, batch)
    assert [token for each in batches for token in each] == list(range(size))
    assert max(each.stop - max(each.start, first) for each in batches) <= rows
    assert {each.start for each in batches} >= set(range(0, size, batch))
    outputs = logit_steps.outputs(size, first, rows)
    assert {token for each in outputs for token in each} == set(range(first, size))
    assert {len(each) for each in outputs} == {min(rows, size - first)}


@pytest.fixture(scope="module")
def long(peer, text_file, tmp_path_factory):
    """A base, its Q4_0, the options for a long chunk, and the result."""
    folder = tmp_path_factory.mktemp("long")
    base = models.dense(folder / "base.gguf", width=64, vocabulary_size=1500)
    peer.run("quantize", base, folder / "q4.gguf", "Q4_0")
    options = {"files": text_file, "ctx_size": SIZE, "chunks": 2, "threads": 1}
    return base, folder / "q4.gguf", options, evaluate(base, folder / "q4.gguf", **options)


def test_the_figures_are_llama_perplexitys(long, text_file, tmp_path):
    base, quantized, _, result = long
    options = "-t", 1, "-c", SIZE, "-b", SIZE, "--kl-divergence-base", tmp_path / "logits"
    logged("Final estimate", "-m", base, "-f", text_file, "--chunks", 2, *options)
    log = logged("Same top p:", "-m", quantized, *options, "--kl-divergence")
    [from_theirs] = evaluate(tmp_path / "logits", quantized, threads=1).models
    theirs = perplexity_figures(log)
    for key, (value, last_digit) in theirs.items():
        assert getattr(from_theirs, key) == pytest.approx(value, 1e-4, last_digit), key
    for key, tolerance in (("kld", 0.01), ("perplexity", 1e-4), ("same_top", 1e-4)):
        assert getattr(result.models[0], key) == pytest.approx(theirs[key][0], tolerance), key


def test_threads_that_share_a_lanes_rows_change_no_figure(long):
    base, quantized, options, result = long
    shared = evaluate(base, quantized, **options | {"threads": 3, "workers": 1})
    assert replace(shared, seconds=0) == replace(result, seconds=0)


def test_a_streamed_model_takes_the_same_steps(text_file, tmp_path, caplog):
    caplog.set_level("INFO")
    model = models.dense(tmp_path / "base.gguf")
    options = {"files": text_file, "ctx_size": SIZE, "chunks": 2, "threads": 1}
    evaluate(model, save_base=tmp_path / "base", **options)
    with pytest.raises(OptionError, match="smallest --max-memory") as refusal:
        evaluate(tmp_path / "base", model, max_memory="1M", threads=1)
    least = re.search(r"works is (\w+)", str(refusal.value))[1]
    found = evaluate(tmp_path / "base", model, max_memory=least, threads=1)
    assert "does not fit" in caplog.text
    assert found.models[0].kld_max < 1e-4
    assert found.models[0].perplexity == pytest.approx(found.base.perplexity, rel=1e-4)

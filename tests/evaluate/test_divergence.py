import math

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from imatrix.engine.compute import kernel
from imatrix.engine.compute.softmax import softmax
from imatrix.stages.evaluate import divergence


def exact(base, other):
    """KL divergences from the definition, in double precision."""
    p, q = (
        x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in np.array([base, other], float)
    )
    return (np.exp(p) * (p - q)).sum(axis=1)


def estimate(base, other):
    base, other = (softmax(np.array(logits, np.float32)) for logits in (base, other))
    targets, kept = np.zeros(len(base.logits), np.int32), divergence.width(base.logits.shape[1])
    return divergence.from_sketches(divergence.sketch(base, targets, kept), other)


@pytest.mark.parametrize("compiled", [True, False])
@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from([1, 7, 2048, 5003]), st.sampled_from([0, 0.1, 30]))
def test_the_softmax_is_that_of_double_precision(compiled, seed, length, spread):
    logits = np.random.default_rng(seed).normal(50, spread, (4, length)).astype(np.float32)
    logits[1].sort()
    logits[2, : length // 2] = -np.inf
    logits[3, seed % length] = np.inf if seed % 2 else np.nan
    with pytest.MonkeyPatch.context() as patch:
        if not compiled:
            patch.setattr(kernel, "load", lambda: None)
        found = softmax(logits)
    expected = np.logaddexp.reduce(logits[:3].astype(float), axis=1)
    assert found.log_totals[:3] == pytest.approx(expected, abs=1e-6)
    assert found.tops[:3].tolist() == logits[:3].argmax(axis=1).tolist()
    assert not np.isfinite(found.log_totals[3])


@settings(max_examples=40)
@given(st.integers(0, 1000), st.sampled_from([0.1, 3, 20]), st.sampled_from([0, 0.01, 2]))
def test_a_small_vocabulary_is_kept_whole(seed, spread, noise):
    random = np.random.default_rng(seed)
    base = random.normal(50, spread, (3, 40)).astype(np.float32)
    other = base + random.normal(0, noise, base.shape).astype(np.float32)
    assert estimate(base, other) == pytest.approx(exact(base, other), rel=1e-3, abs=2e-6)


@pytest.mark.parametrize("noise", [0.02, 0.3, 1.5])
@pytest.mark.parametrize("slope", [1.1, 1.4])  # Of Zipf's law: a long tail, and a short one.
def test_a_sketch_of_a_large_vocabulary_gives_nearly_the_exact_divergence(slope, noise):
    random = np.random.default_rng(1)
    base = -slope * np.log(1 + random.permuted(np.tile(np.arange(70_001), (24, 1)), axis=1))
    # Rare tokens are the further off, so leaving the tail out, or lumping it, would show.
    other = base + noise * random.standard_normal(base.shape) * (0.5 - base / 10)
    ratios = estimate(base, other) / exact(base, other)
    assert abs(ratios.mean() - 1) < 0.01 and abs(ratios - 1).max() < 0.08


def test_one_overrated_token_in_the_tail_counts_in_full():
    base = -1.2 * np.log(1 + np.arange(50_000.0))[None]
    other = base.copy()
    other[0, 40_000] = 1
    assert estimate(base, other) == pytest.approx(exact(base, other), rel=1e-3)


def test_a_sketch_takes_under_a_tenth_of_two_bytes_a_token():
    for vocabulary in (32_000, 49_152, 100_352, 262_144):
        assert divergence.layout(divergence.width(vocabulary), vocabulary).itemsize < vocabulary / 5


@pytest.mark.parametrize("masked", [1, 3000])
def test_a_token_masked_in_both_models_counts_for_nothing(masked):
    found = estimate([[0, 0] + [-np.inf] * masked], [[math.log(3), 0] + [-np.inf] * masked])
    assert found == pytest.approx(0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25), rel=1e-5)

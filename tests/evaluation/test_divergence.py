import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imatrix.evaluation import divergence


def chances(logits):
    weights = [math.exp(float(logit) - float(max(logits))) for logit in logits]
    return [weight / sum(weights) for weight in weights]


@settings(max_examples=40)
@given(st.integers(0, 1000), st.sampled_from([0.1, 3, 20]), st.sampled_from([0, 0.01, 2]))
def test_scores_equal_a_plain_loop(seed, spread, noise):
    random = np.random.default_rng(seed)
    base = random.normal(50, spread, (3, 40)).astype(np.float32)
    other = base + random.normal(0, noise, base.shape).astype(np.float32)
    targets = random.integers(40, size=3)
    packed, base_surprises = divergence.pack(base, targets)
    for row, (kld, surprise, same) in enumerate(divergence.score(packed, other, targets).T):
        p, q = chances(base[row]), chances(other[row])
        expected = sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))
        assert kld == pytest.approx(expected, abs=1e-6 + 1e-3 * math.sqrt(abs(expected)))
        assert surprise == pytest.approx(-math.log(q[targets[row]]), rel=1e-5, abs=1e-5)
        assert base_surprises[row] == pytest.approx(-math.log(p[targets[row]]), rel=1e-5, abs=1e-5)
        assert same == (p.index(max(p)) == q.index(max(q)))


def test_a_token_masked_in_both_models_counts_for_nothing():
    base = np.array([[0, 0, -np.inf]], np.float32)
    other = np.array([[math.log(3), 0, -np.inf]], np.float32)
    packed, _ = divergence.pack(base, np.array([1]))
    kld, surprise, _ = divergence.score(packed, other, np.array([1]))[:, 0]
    assert kld == pytest.approx(0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25), rel=2e-3)
    assert surprise == pytest.approx(math.log(4))


def test_a_near_tie_keeps_its_top_token():
    logits = np.array([[0, 1e-5]], np.float32)
    packed, _ = divergence.pack(logits, np.array([0]))
    assert divergence.score(packed, logits, np.array([0]))[2, 0] == 1


@given(st.lists(st.floats(1e-8, 100) | st.just(0.0), min_size=1, max_size=300))
@settings(max_examples=50)
def test_the_percentile_of_added_histograms_is_numpys(values):
    counts = sum(map(divergence.histogram, np.array_split(np.array(values), 3)))
    assert divergence.percentile(counts, 99) == pytest.approx(np.percentile(values, 99), rel=2e-3)


def test_the_standard_error_is_that_of_the_chunks_means():
    assert divergence.standard_error(np.array([1.0, 3.0])) == pytest.approx(1)
    assert divergence.standard_error(np.array([1.0])) is None


@pytest.mark.parametrize(
    ("chunks", "critical"), [(2, 12.706), (3, 4.303), (4, 3.182), (6, 2.571), (31, 2.042)]
)
def test_noise_ends_at_the_t_tables_value(chunks, critical):
    spread = np.arange(chunks) - (chunks - 1) / 2
    error = math.sqrt(sum(spread**2) / (chunks - 1) / chunks)
    assert divergence.within_noise(spread + 0.995 * critical * error)
    assert not divergence.within_noise(spread - 1.005 * critical * error)

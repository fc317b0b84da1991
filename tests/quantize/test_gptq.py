from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from imatrix.encode import gptq
from imatrix.engine.abi.blocks import Blocks
from imatrix.engine.compute.gram import Gram
from imatrix.ggml_types import TENSOR_TYPES

BLOCKED = [name for name, kind in TENSOR_TYPES.items() if Blocks(kind).size > 1]
WITHIN = "Q4_K", "Q2_K", "Q3_K", "Q6_K", "Q4_0", "Q5_1", "IQ4_NL", "IQ2_XXS", "IQ3_S"


class Shrinking:
    """Loses a part of each value that depends on its importance. Smooth, so that no ties occur."""

    def encode(self, values, importance):
        return (values * importance / (importance + importance.mean())).astype("f4").view("u1")

    def decode(self, data):
        return data.view("f4")


def correlated(random, columns):
    """Gives a function that draws inputs, with uneven columns and a few strong directions."""
    mixing = random.standard_normal((max(2, columns // 16), columns)) / 2
    scales = np.exp(random.standard_normal(columns) / 2)

    def draw(rows):
        shared = random.standard_normal((rows, len(mixing))) @ mixing
        return ((shared + random.standard_normal((rows, columns))) * scales).astype("f4")

    return draw


def as_in_the_paper(weights, x, size, codec):
    """Algorithm 1, with the Cholesky factor of the inverse, in float64."""
    h = x.T.astype(float) @ x.astype(float)
    diagonal = h.diagonal().copy()
    h += np.diag(0.15 * np.median(diagonal) + (0.15 + len(h) / len(x)) * diagonal)
    starts = sorted(range(0, len(h), size), key=lambda s: -diagonal[s : s + size].sum())
    order = [column for start in starts for column in range(start, start + size)]
    u = np.linalg.cholesky(np.linalg.inv(h[order][:, order])).T
    w, q = weights[:, order].astype(float), np.empty(weights.shape)
    for start in range(0, len(h), size):
        block, later = slice(start, start + size), slice(start + size, None)
        inverse = np.linalg.inv(u[block, block])
        done = codec.decode(codec.encode(w[:, block].copy(order="C"), (inverse**2).sum(axis=1)))
        w[:, later] -= (w[:, block] - done) @ inverse @ u[block, later]
        q[:, order[block]] = done
    return q


@settings(max_examples=40)
@given(st.integers(0, 99), st.sampled_from([1, 4, 32]), st.integers(1, 6), st.integers(3, 300))
def test_the_result_is_that_of_the_papers_algorithm(seed, size, blocks, rows):
    random, codec = np.random.default_rng(seed), Shrinking()
    x = correlated(random, size * blocks)(rows)
    weights = random.standard_normal((5, size * blocks), np.float32)
    ours = codec.decode(gptq.quantize(weights, gptq.prepare(x.T @ x, rows, size), codec))
    np.testing.assert_allclose(ours, as_in_the_paper(weights, x, size, codec), atol=1e-4)


def test_a_wide_matrix_is_factored_rightly_and_alike_on_any_number_of_threads():
    random, codec = np.random.default_rng(0), Shrinking()
    x, weights = correlated(random, 1280)(300), random.standard_normal((2, 1280), np.float32)
    with ThreadPoolExecutor(3) as pool:
        spread = gptq.prepare(x.T @ x, 300, 128, Gram(pool.map, "blas").subtract)
    assert (spread.gains == gptq.prepare(x.T @ x, 300, 128, Gram(map, "blas").subtract).gains).all()
    ours = codec.decode(gptq.quantize(weights, spread, codec))
    np.testing.assert_allclose(ours, as_in_the_paper(weights, x, 128, codec), atol=1e-4)


@pytest.mark.parametrize(("columns", "size"), [(64, 32), (1312, 32), (1280, 256)])
def test_the_shift_is_the_damped_least_squares_solution(columns, size):
    random = np.random.default_rng(0)
    x = random.standard_normal((2000, columns), np.float32)
    x += x[:, ::-1] / 2
    sums = random.standard_normal((3, 2000), np.float32) @ x
    h = x.T.astype(float) @ x
    h += np.diag(0.15 * np.median(h.diagonal()) + (0.15 + columns / 2000) * h.diagonal())
    expected = np.linalg.solve(h, sums.T).T
    found = gptq.shift(gptq.prepare(x.T @ x, 2000, size), sums)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.fixture(scope="module")
def layer():
    random = np.random.default_rng(0)
    draw = correlated(random, 1024)
    seen = draw(4096)
    return random.standard_normal((16, 1024), np.float32), seen.T @ seen, draw(512)


@pytest.mark.parametrize("name", BLOCKED)
def test_every_type_with_blocks_errs_less_on_new_inputs_than_with_the_diagonal_alone(layer, name):
    weights, products, unseen = layer
    codec = Blocks(TENSOR_TYPES[name])
    refined = gptq.quantize(weights, gptq.prepare(products, 4096, codec.size), codec)
    standard = codec.encode(weights, products.diagonal() / 4096)
    errors = [np.square((weights - codec.decode(d)) @ unseen.T).sum() for d in (refined, standard)]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_scale_of_the_inputs_does_not_matter(layer, scale):
    weights, products, _ = layer
    codec = Blocks(TENSOR_TYPES["Q4_K"])
    first, second = (
        gptq.quantize(weights, gptq.prepare(h, 4096, 256), codec)
        for h in (products, products * np.float32(scale))
    )
    assert (first == second).all()


def partly_quiet(seed, share, loudness, directions):
    """Inputs on which a share of the columns is quiet, and inputs like them on which none is."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((2048, directions)) @ random.standard_normal((directions, 512))
    x = (x / directions**0.5 + random.standard_normal(x.shape) / 3).astype("f4")
    return x[256:] * np.where(random.random(512) < share, np.float32(loudness), 1), x[:256]


QUIET = st.builds(
    partly_quiet,
    seed=st.integers(0, 99),
    share=st.sampled_from([0.6, 0.1, 0.4, 0.9, 0.98]),
    loudness=st.sampled_from([1e-3, 0.3, 0.1, 0.03, 1e-6, 1e-15, 0]),
    directions=st.sampled_from([1, 4, 32, 512]),
)


class Erring:
    """Row i errs by 1 in the i-th column encoded, so the rows show where every error goes."""

    def __init__(self, columns, size):
        self._errors = iter(np.hsplit(np.eye(columns, dtype="f4"), columns // size))

    def encode(self, values, importance):
        return (values - next(self._errors)).view("u1")

    def decode(self, data):
        return data.view("f4")


@settings(max_examples=30)
@given(QUIET, st.sampled_from([32, 256]))
def test_feedback_amplifies_the_rounding_errors_at_most_four_times_on_any_input(inputs, size):
    seen, codec = inputs[0], Erring(512, size)
    prepared = gptq.prepare(seen.T @ seen, len(seen), size)
    errors = codec.decode(gptq.quantize(np.zeros((512, 512), "f4"), prepared, codec))
    assert np.linalg.norm(errors, 2) < 4.2  # The bound is kept by an estimate.


@settings(max_examples=40)
@given(QUIET, st.sampled_from(WITHIN))
def test_no_input_makes_a_refined_matrix_much_worse_than_the_standard_one(inputs, name):
    (seen, woken), codec = inputs, Blocks(TENSOR_TYPES[name])
    weights = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    prepared = gptq.prepare(seen.T @ seen, len(seen), codec.size)
    blocks = gptq.diagonal_blocks(prepared, codec.kind)
    refined = weights - codec.decode(gptq.quantize(weights, prepared, codec, blocks))
    standard = weights - codec.decode(codec.encode(weights, np.square(seen).mean(axis=0)))
    assert np.linalg.norm(refined, 2) < 2 * np.linalg.norm(standard, 2)  # Each on its worst input.
    assert np.linalg.norm(refined @ woken.T) < 2 * np.linalg.norm(standard @ woken.T)


def test_inputs_that_are_mostly_dead_can_be_used():
    x = np.zeros((100, 64), np.float32)
    x[:, :3] = 1
    assert (gptq.prepare(x.T @ x, 100, 32).importance > 0).all()


@pytest.mark.parametrize("off_diagonal", [np.nan, np.inf, 50.0, None])
def test_impossible_correlations_are_an_error(off_diagonal):
    products = np.zeros((64, 64), np.float32)
    if off_diagonal is not None:
        products[:] = off_diagonal
        np.fill_diagonal(products, 1)
    with pytest.raises(FloatingPointError):
        gptq.prepare(products, 100, 32)

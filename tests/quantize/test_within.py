"""Feedback within a block, judged by the gguf package's decoding."""

import gguf
import numpy as np
import pytest

from imatrix.encode import gptq
from imatrix.encode.codebook import LAYOUTS
from imatrix.encode.grid import GRIDS
from imatrix.engine.abi.blocks import Blocks
from imatrix.ggml_types import TENSOR_TYPES
from tests.quantize.test_gptq import correlated

BITS = {"Q2_K": 2, "Q3_K": 3, "Q4_K": 4, "Q5_K": 5, "Q6_K": 6, "IQ4_XS": 4, "IQ4_NL": 4}
BITS |= {"Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q5_1": 5}
CODEBOOKS = "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"


@pytest.mark.parametrize("name", ["IQ1_S", "TQ1_0", "Q8_0"])
def test_ternary_and_wide_codes_are_left_to_ggml(name):
    feedback = gptq.prepare(np.eye(256, dtype="f4"), 4096, Blocks(TENSOR_TYPES[name]).size)
    assert not gptq.diagonal_blocks(feedback, TENSOR_TYPES[name])


@pytest.mark.parametrize("name", BITS)
def test_no_row_errs_more_than_with_ggmls_codes_and_most_err_less(name):
    random, codec = np.random.default_rng(0), Blocks(TENSOR_TYPES[name])
    assert len(GRIDS[codec.kind].levels) == 2 ** BITS[name]
    x = correlated(random, codec.size)(4096)
    weights = random.standard_normal((203, codec.size), np.float32)
    weights[0], weights[1, :16] = 0, 0
    feedback = gptq.prepare(x.T @ x, len(x), codec.size)
    errors = []
    for blocks in (gptq.diagonal_blocks(feedback, codec.kind), ()):
        data = gptq.quantize(weights, feedback, codec, blocks)
        gaps = weights - gguf.dequantize(data, gguf.GGMLQuantizationType[name]).astype(float)
        errors.append(np.einsum("ij,jk,ik->i", gaps, feedback.gains, gaps))
    assert (errors[0] <= 1.0001 * errors[1]).all()
    assert errors[0].sum() < {32: 0.92, 256: 0.75}[codec.size] * errors[1].sum()


def decoded(data, name):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[name]).astype(float)


def encoded(weights, products, name):
    codec = Blocks(TENSOR_TYPES[name])
    feedback = gptq.prepare(products.astype("f4"), 1 << 20, 256)
    return gptq.quantize(weights, feedback, codec, gptq.diagonal_blocks(feedback, codec.kind))


@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_codebook_errs_far_less_than_with_ggmls_search(name):
    random, codec = np.random.default_rng(0), Blocks(TENSOR_TYPES[name])
    x = correlated(random, 256)(4096)
    weights = random.standard_t(8, (203, 256)).astype("f4")
    weights[0], weights[1, :32] = 0, 0
    ours = decoded(encoded(weights, x.T @ x, name), name)
    theirs = decoded(codec.encode(weights, np.square(x).mean(axis=0)), name)
    assert not ours[0].any()
    errors = [np.square((weights - each) @ x.T).sum() for each in (ours, theirs)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("name", CODEBOOKS)
def test_no_word_of_the_codebook_is_nearer_than_the_one_that_is_chosen(name):
    """Without correlations, and by the gguf package's own table."""
    random, kind = np.random.default_rng(1), getattr(gguf.quants, name)
    importance = np.exp(random.standard_normal(256))
    weights = random.standard_normal((9, 256), np.float32)
    found = decoded(encoded(weights, np.diag(importance), name), name)
    words = kind.grid[0, 0]
    span, group = words.shape[1], LAYOUTS[TENSOR_TYPES[name]].group
    importance = importance + gptq.damping(importance.astype("f4"), 1 << 20)
    for row, start in np.ndindex(9, 256 // group):
        part = slice(start * group, (start + 1) * group)
        sizes = np.abs(found[row, part]).reshape(-1, 1, span)
        aims = (weights[row, part] * np.sign(found[row, part])).reshape(-1, 1, span)
        costs = importance[part].reshape(-1, 1, span)
        scales = sizes.min() / np.unique(words)
        scale = next(s for s in scales if np.isclose(sizes, s * words).all(2).any(1).all())
        least = (costs * (aims - scale * words) ** 2).sum(axis=2).min(axis=1)
        assert ((costs * (aims - sizes) ** 2).sum(axis=2)[:, 0] <= 1.001 * least).all()


@pytest.mark.parametrize("name", CODEBOOKS)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e12])
def test_a_codebook_refuses_what_it_cannot_hold(name, value):
    weights = np.ones((3, 256), np.float32)
    weights[1, 7] = value
    with pytest.raises(FloatingPointError):
        encoded(weights, np.eye(256), name)


@pytest.mark.parametrize("name", CODEBOOKS)
@pytest.mark.parametrize("size", [1e-3, 1e4])
def test_a_codebook_errs_alike_on_small_and_large_weights(name, size):
    weights = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    usual, other = (
        np.linalg.norm(decoded(encoded(weights * each, np.eye(256), name), name) / each - weights)
        for each in (1, size)
    )
    assert other == pytest.approx(usual, rel=0.03)

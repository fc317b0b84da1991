"""Feedback within a block, judged by the gguf package's decoding."""

import gguf
import numpy as np
import pytest

from imatrix.encode import gptq
from imatrix.encode.grid import GRIDS
from imatrix.engine.abi.blocks import Blocks
from imatrix.ggml_types import TENSOR_TYPES
from tests.quantize.test_gptq import correlated

BITS = {"Q2_K": 2, "Q3_K": 3, "Q4_K": 4, "Q5_K": 5, "Q6_K": 6, "IQ4_XS": 4, "IQ4_NL": 4}
BITS |= {"Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q5_1": 5}


@pytest.mark.parametrize("name", ["IQ3_S", "IQ3_XXS", "TQ1_0", "Q8_0"])
def test_codebooks_and_wide_codes_are_left_to_ggml(name):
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

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from imatrix.engine.abi import blocks
from imatrix.engine.compute import k_quants, kernel
from imatrix.ggml_types import TENSOR_TYPES

NAMES = "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0"
KINDS = [TENSOR_TYPES[name] for name in NAMES]


@pytest.fixture(scope="module")
def library():
    library = kernel.build(source=k_quants.SOURCE, fused=False)
    if not k_quants.KQuant(KINDS[0], library).agrees_with_ggml() and ggml_may_fuse():
        pytest.skip("this ggml fuses multiply-adds, and keeps its own encoders")
    return library


def ggml_may_fuse():
    return not np._core._multiarray_umath.__cpu_features__["SSE2"]


def awkward(random, shape):
    """Each group of 16 or 32 values is ordinary, or has one of the traits that searches trip on."""
    values = random.standard_t(3, shape).astype(np.float32)
    rate = random.choice([0, 0.02, 0.5])
    for group in values.reshape(-1, random.choice([16, 32])):
        if random.random() < rate:
            traits = 0, group[0], abs(group), -abs(group) - 50, group * 1e-7, group * 300
            group[:] = (*traits, group.round(), group * (abs(group) > 2))[random.integers(8)]
    return values


@settings(max_examples=350)
@given(
    kind=st.sampled_from(KINDS),
    rows=st.integers(1, 19),
    per_row=st.integers(1, 3),
    magnitude=st.sampled_from([1e-20, 1e-6, 0.02, 0.02, 1, 1e4]),
    spread=st.sampled_from([0, 1, 8]),
    zeros=st.sampled_from([0, 0, 0.3, 0.97]),
    seed=st.integers(0, 2**32),
)
def test_the_bytes_are_ggmls(library, kind, rows, per_row, magnitude, spread, zeros, seed):
    random, columns = np.random.default_rng(seed), blocks.Blocks(kind).size * per_row
    values = awkward(random, (rows, columns)) * np.float32(magnitude)
    importance = np.exp(spread * random.standard_normal(columns, np.float32))
    importance[random.random(columns) < zeros] = 0
    ours = k_quants.KQuant(kind, library).unchecked(values, importance)
    assert np.array_equal(ours, blocks.encode(kind, values, importance))


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_weights_take_the_fast_way(library, kind):
    assert isinstance(k_quants.codec(kind), k_quants.KQuant)
    values = np.random.default_rng(1).standard_normal((64, 256), np.float32)
    codec, data = k_quants.KQuant(kind, library), np.zeros(values.nbytes, np.uint8)
    arrays = values, np.ones(256, np.float32), data, codec._functions
    per_row = 256 // codec.size
    layout = kind, k_quants._BITS[kind], codec.size, codec.nbytes, 64 * per_row, per_row
    left_to_ggml = library.encode_k(*layout, *(array.ctypes.data for array in arrays))
    assert left_to_ggml <= 1


def test_an_encoder_that_only_rounds_differently_is_found_out(library):
    if not np._core._multiarray_umath.__cpu_features__["FMA3"]:
        pytest.skip("this CPU cannot fuse multiply-adds")
    fused = kernel.build(source=k_quants.SOURCE, fused=True)
    assert not any(k_quants.KQuant(kind, fused).agrees_with_ggml() for kind in KINDS)

import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, strategies as st

from imatrix.engine.abi import tensor
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import INPUT
from imatrix.engine.compute import attention, kernel
from imatrix.engine.compute.matmul import Multiplier
from imatrix.ggml_types import F16, F32
from tests.support.tensors import Workshop


def build(made, q, k, v, mask, settings=(0.3, 0.0, 0.0), is_input=True):
    mask = made.holding(F16, mask)
    mask.flags |= INPUT * is_input
    sources = made.holding(F32, q), made.holding(F16, k), made.holding(F16, v), mask
    return made.node("ggml_flash_attn_ext", *sources, *settings)


def banded(queries, keys, behind, ahead):
    distance = np.arange(keys) - np.arange(queries)[:, None]
    return np.where((-behind <= distance) & (distance <= ahead), 0, -np.inf)


@given(
    queries=st.integers(1, 80) | st.just(300),
    spare=st.integers(0, 20),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    band=st.tuples(st.integers(0, 100), st.sampled_from([0, 0, 5, 100])),
    spread=st.sampled_from([1, 30]),
    lanes=st.sampled_from([(), ("LANES=4",), ("LANES=16",)]),
)
def test_attention_is_the_softmax_of_the_keys_in_sight(
    queries, spare, heads, widths, band, spread, lanes
):
    check(kernel.load(*lanes), queries, spare, heads, widths, band, spread)


@pytest.mark.skipif(not shutil.which("clang"), reason="Clang is not installed.")
@pytest.mark.parametrize("lanes", [(), ("LANES=4",)])
def test_attention_is_right_under_clang(lanes, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    check(kernel.build(*lanes), 77, 9, (2, 3), (70, 33), (40, 5), 30)


def check(library, queries, spare, heads, widths, band, spread):
    random, keys, (shared, group) = np.random.default_rng(queries), queries + spare, heads
    q = spread * random.normal(size=(shared * group, queries, widths[0])).astype(np.float32)
    k, v = (random.normal(size=(shared, keys, width)).astype(np.float16) for width in widths)
    mask, found = banded(queries, keys, *band), []
    with Workshop() as made, mock.patch.object(kernel, "load", lambda: library):
        node = build(made, q, k, v, mask)
        for threads in (1, 4):
            tensor.elements(node)[:] = np.nan
            attention.attend(node, attention.spans(node), Multiplier(threads))
            found.append(tensor.elements(node)[0].copy())
    scores = 0.3 * q.astype(float) @ np.repeat(k, group, 0).transpose(0, 2, 1) + mask
    weights = np.exp(scores - scores.max(2, keepdims=True))
    expected = weights / weights.sum(2, keepdims=True) @ np.repeat(v, group, 0)
    assert np.abs(found[0] - expected.transpose(1, 0, 2)).max() < 1e-5 * spread
    assert (found[0] == found[1]).all()


ONES = [np.ones((1, 4, 8))] * 3
CAUSAL = banded(4, 4, 9, 0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_shows_in_the_result(value):
    k = np.ones((1, 4, 8))
    k[0, 2, 0] = value
    with Workshop() as made:
        node = build(made, ONES[0], k, ONES[2], CAUSAL)
        attention.attend(node, attention.spans(node), Multiplier(1))
        assert np.isnan(tensor.elements(node)[0, :, 0, 0]).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    "unusual",
    [
        {"mask": np.where(np.eye(4) + np.eye(4, k=2), 0, -np.inf)},
        {"mask": banded(4, 4, 9, -1)},
        {"mask": np.where(np.eye(4), 0, CAUSAL - 0.5)},
        {"mask": CAUSAL, "is_input": False},
        {"mask": CAUSAL, "settings": (0.3, 8.0, 0.0)},
        {"mask": CAUSAL, "settings": (0.3, 0.0, 50.0)},
        {"mask": CAUSAL, "settings": (-0.3, 0.0, 0.0)},
    ],
    ids=["a gap", "no key", "a bias", "a computed mask", "ALiBi", "a cap", "a negative scale"],
)
def test_any_other_attention_is_left_to_the_engine(unusual):
    with Workshop() as made:
        assert attention.spans(build(made, *ONES, **unusual)) is None


def test_attention_with_sinks_is_left_to_the_engine():
    with Workshop() as made:
        node = build(made, *ONES, CAUSAL)
        assert attention.spans(node).tolist() == [[0, 1], [0, 2], [0, 3], [0, 4]]
        llama.ggml_flash_attn_ext_add_sinks(node.address, made.holding(F32, np.ones(1)).address)
        assert attention.spans(node) is None

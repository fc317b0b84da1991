import functools
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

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
    with Workshop() as made, mock.patch.object(kernel, "load", lambda **_: library):
        node = build(made, q, k, v, mask)
        for threads in (1, 4):
            tensor.elements(node)[:] = np.nan
            attention.attend(node, attention.spans(node), Multiplier(threads), "kernel")
            found.append(tensor.elements(node)[0].copy())
    assert np.abs(found[0] - exactly(q, k, v, mask)).max() < 1e-5 * spread
    assert (found[0] == found[1]).all()


def exactly(q, k, v, mask):
    group = len(q) // len(k)
    scores = 0.3 * q.astype(float) @ np.repeat(k, group, 0).transpose(0, 2, 1) + mask
    weights = np.exp(scores - scores.max(2, keepdims=True))
    return (weights / weights.sum(2, keepdims=True) @ np.repeat(v, group, 0)).transpose(1, 0, 2)


def attended(backend, q, k, v, mask, threads=1):
    with Workshop() as made:
        node = build(made, q, k, v, mask)
        tensor.elements(node)[:] = np.nan
        attention.attend(node, attention.spans(node), Multiplier(threads), backend)
        return tensor.elements(node)[0].copy()


def heads_of(tokens, length=64, width=64):
    random = np.random.default_rng(tokens)
    q = random.normal(size=(2, tokens, length)).astype(np.float32)
    return q, *(random.normal(size=(1, tokens, n)).astype(np.float16) for n in (length, width))


def check_narrow(tokens, length, width, band, cut):
    q, k, v = heads_of(tokens, length, width)
    mask = banded(tokens, tokens, *band)
    found = attended("int16", q, k, v, mask)
    gaps = np.linalg.norm(found - exactly(q, k, v, mask), axis=2)
    assert (gaps < 5e-3 * np.linalg.norm(found, axis=2)).all()
    assert tokens < 3 or (found != attended("kernel", q, k, v, mask)).any()
    # In two steps, of which the first lacks the later keys, and on other threads.
    cut = max(1, int(cut * tokens))
    steps = [slice(cut), slice(cut, None)] if cut < tokens else [slice(None)]
    parts = [attended("int16", q[:, step], k, v, mask[step], threads=2) for step in steps]
    assert (np.concatenate(parts) == found).all()


@settings(max_examples=40)
@given(
    tokens=st.integers(1, 80) | st.sampled_from([256, 300, 530]),
    length=st.sampled_from([32, 96, 256]),
    width=st.sampled_from([32, 96, 256]),
    band=st.tuples(st.sampled_from([2, 40, 1000]), st.sampled_from([0, 0, 5, 1000])),
    cut=st.floats(0, 1),
    lanes=st.sampled_from([(), ("LANES=4",), ("LANES=16",)]),
)
def test_attention_in_16_bits_is_close_and_the_same_however_it_is_divided(
    tokens, length, width, band, cut, lanes
):
    with mock.patch.object(kernel, "load", functools.partial(kernel.load, *lanes)):
        check_narrow(tokens, length, width, band, cut)


@pytest.mark.skipif(not shutil.which("clang"), reason="Clang is not installed.")
def test_attention_in_16_bits_is_right_under_clang(monkeypatch):
    monkeypatch.setenv("CC", "clang -Wall -Werror -Wno-unused-function")
    monkeypatch.setattr(kernel, "load", kernel.build)
    check_narrow(300, 64, 96, (270, 0), 0.4)


@pytest.mark.parametrize(("length", "width"), [(80, 64), (64, 80), (288, 64), (64, 288)])
def test_heads_of_other_sizes_are_done_in_float32(length, width):
    given = *heads_of(20, length, width), banded(20, 20, 99, 0)
    assert (attended("int16", *given) == attended("kernel", *given)).all()


def test_equal_weights_on_the_largest_values_overflow_nothing():
    q, k, v = heads_of(600)
    found = attended("int16", 0 * q, k, np.full_like(v, -6e4), banded(600, 600, 999, 999))
    np.testing.assert_allclose(found, -6e4, 1e-3)


@pytest.mark.parametrize(
    ("part", "tokens", "in_floats"),
    [
        (0, [7, 50], [7, 50]),
        (1, [50], range(50, 90)),
        (2, [7, 50], []),
        (2, range(50, 90), range(56, 90)),
    ],
    ids=["queries", "a key", "two values", "many values"],
)
def test_outliers_spoil_nothing_in_16_bits(part, tokens, in_floats):
    q, k, v = heads = heads_of(90)
    q[..., 5] = k[..., 5] = 0  # So the outlier is large only in the rounding of its neighbours.
    heads[part][:, tokens, 5] = 3e4
    mask = banded(90, 90, 99, 0)
    found = attended("int16", q, k, v, mask)
    assert np.abs(np.delete(found - exactly(q, k, v, mask), 5, axis=2)).max() < 3e-3
    same = (found == attended("kernel", q, k, v, mask)).all(axis=(1, 2))
    assert list(np.flatnonzero(same[1:]) + 1) == list(in_floats)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("part", range(3))
def test_16_bits_hide_nothing_that_is_not_finite(part, value):
    heads = [np.ones((1, 20, 32)) for _ in range(3)]
    heads[part][0, 13, 9] = value
    found = attended("int16", *heads, banded(20, 20, 99, 0))
    spoiled = np.flatnonzero(~np.isfinite(found).all(axis=(1, 2)))
    assert list(spoiled) == list(range(13, 20 if part else 14))


ONES = [np.ones((1, 4, 8))] * 3
CAUSAL = banded(4, 4, 9, 0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_shows_in_the_result(value):
    k = np.ones((1, 4, 8))
    k[0, 2, 0] = value
    with Workshop() as made:
        node = build(made, ONES[0], k, ONES[2], CAUSAL)
        attention.attend(node, attention.spans(node), Multiplier(1), "kernel")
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

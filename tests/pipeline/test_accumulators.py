"""From a real ggml node to its entry, against a plain loop."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings, strategies as st

from imatrix.engine.abi import tensor
from imatrix.engine.compute import kernel
from imatrix.engine.graph import routing
from imatrix.engine.graph.record import WeightUse
from imatrix.errors import EngineError
from imatrix.ggml_types import BF16, F16, F32, I32
from imatrix.pipeline.accumulators import Squares, accumulate
from tests.support.tensors import Workshop, layouts, read

small = st.integers(1, 3)
kinds = st.sampled_from([F32, F16, BF16])
PLAIN = {"order": (0, 1, 2, 3), "gaps": (0, 0, 0), "offset": 0}


@contextlib.contextmanager
def reading(on_host, compiled):
    """With the copy that a device's memory needs, and with NumPy in place of the kernel."""
    library = kernel.load() if compiled else None
    with (
        mock.patch.object(tensor.Tensor, "on_host", on_host),
        mock.patch.object(kernel, "load", lambda: library),
    ):
        yield


def entry_of(node, experts):
    shape = node.source(0).shape
    use = WeightUse("w", "F32", experts, False, tuple(range(shape[2] * shape[3])), ())
    sums = Squares([use], {"w": shape})
    sums.add(use, tensor.rows(node.source(1)), routing.route(node))
    return sums.entries["w"]


def assert_holds(entry, rows_by_matrix):
    assert entry.counts.tolist() == [len(rows) for rows in rows_by_matrix]
    for matrix, rows in enumerate(rows_by_matrix):
        for column in range(entry.columns):
            values = [float(row[column]) for row in rows]
            assert entry.squares[matrix, column] == pytest.approx(sum(v * v for v in values), 1e-13)
            assert entry.sums[matrix, column] == pytest.approx(sum(values), abs=1e-12)


def check_heads(kind, columns, tokens, heads, repeats, layout, on_host, compiled=True):
    ne2, ne3 = heads[0] * repeats[0], heads[1] * repeats[1]
    values = np.random.default_rng(0).normal(size=(ne3, ne2, tokens, columns))
    with Workshop() as made:
        x = made.strided(kind, values, **layout)
        weight = made.holding(F32, np.zeros((heads[1], heads[0], 2, columns)))
        node, stored = made.node("ggml_mul_mat", weight, x), read(x)
        with reading(on_host, compiled):
            entry = entry_of(node, experts=False)
    expected = [[] for _ in range(heads[0] * heads[1])]
    for i3, i2, i1 in itertools.product(range(ne3), range(ne2), range(tokens)):
        expected[i3 // repeats[1] * heads[0] + i2 // repeats[0]].append(stored[i3, i2, i1])
    assert np.allclose(stored, values, 1e-2)
    assert_holds(entry, expected)
    assert entry.per_head == (len(expected) > 1)


HEADS = {
    "kind": kinds,
    "columns": st.integers(1, 9),
    "tokens": st.integers(1, 6),
    "heads": st.tuples(small, small),
    "repeats": st.tuples(small, st.integers(1, 2)),
    "layout": layouts,
}


@given(**HEADS, on_host=st.booleans(), compiled=st.booleans())
@example(F32, 5, 1, (1, 1), (1, 1), PLAIN | {"order": (1, 0, 2, 3), "gaps": (2, 0, 0)}, False, True)
@example(F32, 1, 5, (1, 1), (1, 1), PLAIN | {"order": (1, 0, 2, 3)}, True, True)
@example(F32, 8, 5, (2, 2), (3, 2), PLAIN | {"offset": 1}, True, True)
def test_rows_are_taken_by_their_strides_and_summed_per_head(
    kind, columns, tokens, heads, repeats, layout, on_host, compiled
):
    check_heads(kind, columns, tokens, heads, repeats, layout, on_host, compiled)


def sized_by_element_count(self):
    return int(np.prod(self.shape)) * (4 if self.type == F32 else 2)


def stepped_by_ne0(source, right=tensor.elements):
    size, (ne0, ne1, ne2, ne3) = right(source).itemsize, source.shape
    strides = (source.nb[3], source.nb[2], ne0 * size, source.nb[0])
    return np.ndarray((ne3, ne2, ne1, ne0), right(source).dtype, tensor.memory(source), 0, strides)


@pytest.mark.parametrize(
    "fault",
    [
        mock.patch.object(tensor.Tensor, "nbytes", property(sized_by_element_count)),
        mock.patch.object(tensor, "elements", stepped_by_ne0),
    ],
    ids=["buffer sized by element count", "rows stepped by ne[0]"],
)
def test_that_comparison_catches_the_classic_faults(fault):
    @settings(phases=[Phase.generate], report_multiple_bugs=False)
    @given(**HEADS)
    def compare(**case):
        check_heads(**case, on_host=False)

    with fault, pytest.raises((AssertionError, ValueError)):
        compare()


@given(
    kind=kinds,
    shape=st.tuples(st.integers(1, 6), small, st.integers(1, 9)),
    experts=st.integers(1, 5),
    shared=st.booleans(),
    layout=layouts,
    ids_layout=layouts,
    on_host=st.booleans(),
    compiled=st.booleans(),
)
def test_rows_are_summed_per_expert(
    kind, shape, experts, shared, layout, ids_layout, on_host, compiled
):
    (tokens, slots, columns), random = shape, np.random.default_rng(experts)
    ids = random.integers(-1, experts, (tokens, slots))
    with Workshop() as made:
        values = random.normal(size=(tokens, 1 if shared else slots, columns))
        x, routes = made.strided(kind, values, **layout), made.strided(I32, ids, **ids_layout)
        weight = made.holding(F32, np.zeros((experts, 2, columns)))
        node, stored = made.node("ggml_mul_mat_id", weight, x, routes), read(x)[0]
        with reading(on_host, compiled):
            entry = entry_of(node, experts=True)
    expected = [[] for _ in range(experts)]
    for (token, slot), expert in np.ndenumerate(ids):
        if expert >= 0:
            expected[expert].append(stored[token, 0 if shared else slot])
    assert_holds(entry, expected)
    assert not entry.per_head


def test_an_id_past_the_experts_is_an_error():
    with Workshop() as made:
        weight, x = made.holding(F32, np.ones((2, 2, 4))), made.holding(F32, np.ones((1, 1, 4)))
        node = made.node("ggml_mul_mat_id", weight, x, made.holding(I32, np.array([[2]])))
        with pytest.raises(EngineError, match="outside its 2"):
            routing.route(node)


@pytest.mark.parametrize("compiled", [True, False])
def test_sums_keep_what_float32_would_lose(compiled):
    x = np.array([[4096]] + [[1]] * 1001, np.float32)  # In float32, 4096² + 1 is 4096².
    squares, sums = np.zeros(1), np.zeros(1)
    with reading(True, compiled):
        accumulate(x, np.arange(len(x)), squares, sums)
    assert (squares[0], sums[0]) == (4096**2 + 1001, 4096 + 1001)

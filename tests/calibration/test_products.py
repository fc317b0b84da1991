import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imatrix.calibration.products import Products, shortening

from imatrix.calibration.accumulators import Correlations
from imatrix.engine.compute import gram
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.graph.record import WeightUse
from imatrix.engine.graph.routing import by_expert


@settings(max_examples=25)
@given(
    st.sampled_from([1, 7, 64, 512, 1100]),
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 3, 31, 200, 600])), max_size=8),
)
def test_each_matrix_gets_the_outer_products_of_its_rows_however_they_arrive(columns, arrivals):
    random = np.random.default_rng(0)
    products, expected = Products(3, columns), np.zeros((3, columns, columns))
    for matrix, count in arrivals:
        rows = random.integers(-3, 4, (count, columns)).astype(np.float32)  # Sums are exact.
        expected[matrix] += rows.T.astype(float) @ rows.astype(float)
        products.add(matrix, rows)
        rows[:] = np.nan  # The engine reuses its memory.
    assert (products.total() == expected).all()


@pytest.mark.parametrize(
    ("lengths", "factors"),
    [
        ([1, 2, 2, 10, 4000], [1, 1, 1, 1, 10 / 4000]),
        ([0, 0, 0, 0, 2, 2, 20], [1, 1, 1, 1, 1, 1, 0.5]),
        ([1e30, 1e30, 1e31], [1, 1, 0.5]),
        ([0, 0], [1, 1]),
    ],
)
def test_a_row_is_shortened_to_five_times_the_median_of_those_that_are_not_zero(lengths, factors):
    rows = np.outer(lengths, [0.6, 0, -0.8]).astype(np.float32)
    np.testing.assert_allclose(shortening(rows), factors, 1e-6)


def test_an_experts_only_row_is_shortened_in_its_correlations_and_not_in_the_imatrix():
    use = WeightUse("w", "BF16", experts=True, replaceable=True, matrices=(0, 1), input=())
    sums = Correlations([use], {"w": (2, 1, 2, 1)})
    x = np.array([[600, 800], [1, 0], [0, 1]], np.float32)
    sums.add(use, x, by_expert(np.array([[0], [1], [1]], np.int32), 2, 1))
    np.testing.assert_allclose(sums.stats().products["w"], [[[9, 12], [12, 16]], np.eye(2)], 1e-6)
    assert sums.entries["w"].squares.tolist() == [[360_000, 640_000], [1, 1]]


@pytest.mark.parametrize(("backend", "within"), [("kernel", 1e-5), ("int16", 1e-3)])
@pytest.mark.parametrize("columns", [32, 288])
def test_the_kernel_gives_the_same_products_whatever_the_columns_sizes(backend, within, columns):
    random = np.random.default_rng(0)
    rows = (random.normal(size=(2300, columns)) * 10 ** random.uniform(-3, 3, columns)).astype("f4")
    expected, totals = rows.T.astype(float) @ rows.astype(float), []
    for threads in (1, 3):
        products = Products(1, columns, functools.partial(gram.add, backend, Multiplier(threads)))
        for part in np.split(rows, [5, 50, 230]):
            products.add(0, part)
        totals.append(products.total()[0])
    lengths = np.sqrt(expected.diagonal())
    assert (np.abs(totals[0] - expected) / np.outer(lengths, lengths)).max() < within
    assert (totals[0] == totals[1]).all()

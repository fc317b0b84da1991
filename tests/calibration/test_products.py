import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imatrix.calibration.accumulators import Correlations
from imatrix.calibration.products import Products, shortening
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

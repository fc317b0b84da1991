import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from imatrix.collection.products import Products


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

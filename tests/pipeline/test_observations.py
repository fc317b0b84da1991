import numpy as np
import pytest

from imatrix.pipeline import observations
from imatrix.pipeline.observations import Observations, lengths_of, shortening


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
    np.testing.assert_allclose(shortening(lengths_of(rows)), factors, 1e-6)


def test_each_expert_gets_its_own_rows_from_chunks_written_in_any_order(tmp_path):
    random, chunks, tokens = np.random.default_rng(0), 5, 700
    x, drift = random.normal(size=(2, chunks, tokens, 8)).astype("f4")
    chosen = random.integers(3, size=(chunks, 2 * tokens), dtype="i4")
    weight, share = random.random((2, chunks, 2 * tokens), "f4")
    row = np.repeat(np.arange(tokens, dtype="i4"), 2)
    (path := tmp_path / "rows").touch()
    for n in (3, 0, 4, 1, 2):
        record = {"x": x[n], "matrix": chosen[n], "row": row, "weight": weight[n]}
        record |= {"share": share[n], "drift": drift[n]}
        layout = {name: (values.dtype, values.shape) for name, values in record.items()}
        observations.Record(path, n, chunks, layout).write(**record)
        np.testing.assert_array_equal(observations.rows_in(path, n), x[n])
    seen = Observations([path])
    for expert in range(3):
        places = [
            (n, i) for n in range(chunks) for i in range(2 * tokens) if chosen[n, i] == expert
        ]
        [pair] = seen.batches(expert, "drift")
        gaps, inputs = (side.values() for side in pair)
        assert seen.count(expert) == len(places)
        np.testing.assert_array_equal(inputs, [x[n, i // 2] * weight[n, i] for n, i in places])
        np.testing.assert_array_equal(gaps, [drift[n, i // 2] * share[n, i] for n, i in places])


@pytest.mark.parametrize(
    ("gates", "expected"),
    [([-0.3], [1]), ([0.3, 0.4], [0.6, 0.8]), ([1] * 8, [0.25] * 8), ([0, 0], [0, 0])],
)
def test_a_lone_weight_takes_the_whole_drift_and_experts_at_most_twice_it(gates, expected):
    np.testing.assert_allclose(observations.shares(np.float32([gates])), [expected], rtol=1e-6)

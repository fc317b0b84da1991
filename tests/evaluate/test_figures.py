import math

import numpy as np
import pytest

from imatrix.evaluation import noise


def test_the_standard_error_is_that_of_the_mean():
    assert noise.standard_error(np.array([1.0, 3.0])) == pytest.approx(1)
    assert noise.standard_error(np.array([1.0])) is None


@pytest.mark.parametrize(
    ("chunks", "critical"), [(2, 12.706), (3, 4.303), (4, 3.182), (6, 2.571), (31, 2.042)]
)
def test_noise_ends_at_the_t_tables_value(chunks, critical):
    spread = np.arange(chunks) - (chunks - 1) / 2
    error = math.sqrt(sum(spread**2) / (chunks - 1) / chunks)
    assert noise.within_noise(spread + 0.995 * critical * error)
    assert not noise.within_noise(spread - 1.005 * critical * error)

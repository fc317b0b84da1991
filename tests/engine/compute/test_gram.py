from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from imatrix.engine.abi import library
from imatrix.engine.compute.gram import Gram
from imatrix.engine.gathered import Gathered
from imatrix.options.run import Launch
from imatrix.workers.process import Remote
from tests.support.vulkan import vulkan  # noqa: F401


@pytest.mark.parametrize(("matmul", "within"), [("blas", 1e-5), ("kernel", 1e-5), ("narrow", 5e-3)])
@pytest.mark.parametrize(
    ("left", "right"), [(None, 7), (None, 32), (None, 288), (64, 288), (352, 544)]
)
def test_the_sums_are_right_whatever_the_columns_sizes_and_the_threads(matmul, within, left, right):
    library.start()
    random = np.random.default_rng(0)
    a, b = (
        (random.normal(size=(2300, columns)) * 10 ** random.uniform(-3, 3, columns)).astype("f4")
        for columns in (left or right, right)
    )
    a = a if left else b

    def batches():
        for some in np.split(np.arange(2300), [5, 50, 230]):
            # From pages of 100 rows, twice as large as they count.
            sides = [
                Gathered(
                    2 * side.reshape(23, 100, -1), *divmod(some, 100), np.full(len(some), 0.5, "f4")
                )
                for side in (a, b)
            ]
            yield sides[0 if left else 1], sides[1]

    with ThreadPoolExecutor(3) as pool:
        alone, together = (Gram(spread, matmul)(batches) for spread in (map, pool.map))
    lengths = np.outer(*(np.linalg.norm(side.astype(float), axis=0) for side in (a, b)))
    assert (np.abs(alone - a.T.astype(float) @ b.astype(float)) / lengths).max() < within
    assert (alone == together).all()


@pytest.mark.parametrize("nonzero", [1, 2, 4, 5, 128, 256])
def test_equal_columns_overflow_no_narrow_sum(nonzero):
    """They reach the bound that the scales are chosen by."""
    library.start()
    random = np.random.default_rng(nonzero)
    x = np.zeros((256, 64), "f4")
    x[random.permutation(256)[:nonzero]] = random.choice([-1, 1], 64) * random.uniform(1, 9, 64)
    rows = Gathered.of(x)
    np.testing.assert_allclose(Gram(map, "narrow")(lambda: [(rows, rows)]), x.T @ x, rtol=0.1)


def test_a_device_takes_a_product_from_its_target(vulkan):  # noqa: F811
    random = np.random.default_rng(0)
    target, a, b = (random.standard_normal(s, "f4") for s in ((96, 64), (96, 256), (128, 64)))
    with Remote("tests.engine.compute.on_device:Subtracting", Launch(False, vulkan)) as worker:
        found, on_host, failure = worker.call(lambda it: it.run(target, a, b))
    assert (on_host, failure) == (0, None)
    for each in found:  # A device may round the factors to half precision.
        np.testing.assert_allclose(each, target - a[:, ::2].astype(float) @ b, atol=0.05)

"""What turns logits into probabilities, found without writing the probabilities down."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.compute import kernel


class Softmax(NamedTuple):
    """A row for each token. A probability's logarithm is its logit minus the row's `log_totals`."""

    logits: NDArray[np.float32]
    log_totals: NDArray[np.float64]
    tops: NDArray[np.int64]

    def log_probabilities(self, ids: NDArray[np.integer]) -> NDArray[np.float64]:
        """Of one id for each row."""
        return np.asarray(self.logits[np.arange(len(ids)), ids] - self.log_totals)


def softmax(logits: NDArray[np.float32]) -> Softmax:
    """A row that holds NaN or positive infinity has no number as its total."""
    logits = np.ascontiguousarray(logits, np.float32)
    sums = np.empty(len(logits))
    tops = np.empty(len(logits), np.int64)
    with np.errstate(all="ignore"):
        if library := kernel.load():
            library.normalizers(
                logits.ctypes.data, *logits.shape, sums.ctypes.data, tops.ctypes.data
            )
        else:
            for index, row in enumerate(logits):  # One at a time, it stays in the cache.
                tops[index] = row.argmax()
                sums[index] = np.exp(row - row[tops[index]]).sum(dtype=np.float64)
        return Softmax(logits, np.log(sums) + logits[np.arange(len(logits)), tops], tops)

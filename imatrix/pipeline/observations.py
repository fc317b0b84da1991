"""The rows that a weight was multiplied by, kept on disk so that no matrix of sums need be.

A file is a NumPy array with a record for each chunk. A record holds the input's rows `x`, and for
each product of a row with a matrix (an expert or a head) that `matrix`, its `row` and a `weight`.
If the result joins the residual stream, it also holds the `drift` for each token, which is what the
stream lacks there against the original model's, and each product's `share` in making up for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

LONGEST = 5  # Times the median length.
_BATCH = 1024


def shortening(x: Floats, longest: float = LONGEST) -> Floats:
    """A factor for each of a chunk's rows, which leaves none far longer than the usual one.

    A few tokens have inputs thousands of times the usual size. Their error matters little, since a
    norm follows, yet they would rule the correlations at the expense of all other tokens. A row
    that is not finite gets 0.
    """
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=float))
        usual = lengths[np.isfinite(lengths) & (lengths > 0)]
        limit = longest * np.median(usual) if len(usual) else 1
        return np.asarray(np.nan_to_num(limit / np.maximum(lengths, limit)), np.float32)


@np.errstate(all="ignore")
def shares(gates: Floats) -> Floats:
    """How much of a token's drift each of its experts is asked for, from a row of their gates.

    Experts can predict different parts of the drift, so their shares add up to more than one. They
    stop at two, where experts that all succeed would leave a drift as large as the one they met.
    """
    sizes = np.abs(gates)
    whole = np.maximum(np.linalg.norm(sizes, axis=1), sizes.sum(axis=1) / 2)
    return np.asarray(np.nan_to_num(sizes / whole[:, None]), np.float32)


def write(path: Path, place: int, count: int, record: Mapping[str, NDArray[Any]]) -> None:
    """One of `count` records. Each writer also writes the header, which is the same for all."""
    kind = np.dtype([(name, array.dtype, array.shape) for name, array in record.items()])
    header = {"descr": kind.descr, "fortran_order": False, "shape": (count,)}
    with path.open("r+b") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(place * kind.itemsize, 1)
        for array in record.values():
            file.write(np.ascontiguousarray(array).data)


class Batch(NamedTuple):
    """Some of one matrix's inputs, each times its weight."""

    x: Floats
    gap: Floats | None  # The drift that they are to make up for, or what they lack themselves.


class Observations(NamedTuple):
    """A weight's inputs, with a file for each place where the model multiplies by it."""

    files: Sequence[Path]
    original: Path | None = None  # The original model's inputs, for a weight with one place.

    def count(self, matrix: int) -> int:
        return sum(int((_opened(path)["matrix"] == matrix).sum()) for path in self.files)

    def has_drift(self) -> bool:
        return "drift" in _opened(self.files[0]).dtype.names

    def has_original(self) -> bool:
        """Not if each expert has rows of its own, since the original may have chosen others."""
        first = _opened(self.files[0])[0]
        routed = np.ptp(first["matrix"]) and len(first["row"]) == len(first["x"])
        return bool(self.original and not routed)

    def batches(self, matrix: int, gaps: bool = False) -> Iterator[Batch]:
        for path in self.files:
            chunks, products = np.nonzero(_opened(path)["matrix"] == matrix)
            for first in range(0, len(chunks), _BATCH):
                some = chunks[first : first + _BATCH], products[first : first + _BATCH]
                # Mapped anew each time, so that the pages that were read do not add up.
                yield self._batch(_opened(path), *some, gaps)

    def _batch(
        self, records: Any, chunks: NDArray[np.intp], products: NDArray[np.intp], gaps: bool
    ) -> Batch:
        rows, weights = (records[name][chunks, products] for name in ("row", "weight"))
        x = records["x"][chunks, rows]
        gap = None
        x *= weights[:, None]
        if gaps and "drift" in records.dtype.names:
            slots = records["row"].shape[1] // records["drift"].shape[1]
            gap = records["drift"][chunks, products // slots]
            gap *= records["share"][chunks, products, None]
        elif gaps and self.original:
            gap = _opened(self.original)["x"][chunks, rows] * weights[:, None] - x
            gap *= shortening(gap)[:, None]
        return Batch(x, gap)


def _opened(path: Path) -> Any:
    return np.load(path, mmap_mode="r", allow_pickle=False).view(np.ndarray)

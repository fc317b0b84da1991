"""Rows of activations to sums."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from imatrix.collection.products import Products, shortening
from imatrix.engine.compute import kernel
from imatrix.engine.graph.record import WeightUse
from imatrix.engine.graph.routing import Indices, Routing
from imatrix.engine.process import returnable
from imatrix.matrix import Entry, Floats

_LARGEST = float(np.finfo(np.float32).max)  # What a file can hold.


def accumulate(x: NDArray[np.float32], rows: Indices, squares: Floats, sums: Floats) -> None:
    """Adds x² and x over `rows` to a row each, in float64 throughout."""
    if library := kernel.load():
        library.accumulate(
            *(x.ctypes.data, x.strides[0], rows.ctypes.data, len(rows), x.shape[1]),
            *(squares.ctypes.data, sums.ctypes.data),
        )
        return
    for start in range(0, len(rows), 64):  # Few enough to stay in the cache.
        block = x[rows[start : start + 64]].astype(np.float64)
        squares += np.einsum("ij,ij->j", block, block)
        sums += block.sum(axis=0)


class Sums:
    """An entry for each weight in `uses`, sized by the model's header as the quantizer wants it."""

    def __init__(
        self,
        uses: Iterable[WeightUse],
        shapes: Mapping[str, tuple[int, ...]],
        correlate: bool = False,
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self.products: dict[str, Products] = {}
        for use in uses:
            columns, _, ne2, ne3 = shapes[use.weight]
            size = ne2 * ne3
            # Heads share one count in a file, so slices that are used one by one are not heads.
            per_head = not use.experts and len(set(use.matrices)) == size > 1
            squares, sums = np.ndarray((2, size, columns), float, returnable(16 * size * columns))
            self.entries[use.weight] = Entry(squares, sums, np.zeros(size, np.int64), per_head)
            if correlate:
                self.products[use.weight] = Products(size, columns)

    def add(self, use: WeightUse, x: NDArray[np.float32], routing: Routing) -> None:
        entry = self.entries[use.weight]
        assert entry.sums is not None
        # Over all experts together, since one of them may get nothing but the long rows.
        factors = shortening(x) if self.products else None
        for matrix, rows, _ in routing.groups():
            row = use.matrices[matrix]
            accumulate(x, rows, entry.squares[row], entry.sums[row])
            entry.counts[row] += len(rows)
            if factors is not None:
                self.products[use.weight].add(row, x[rows] * factors[rows, None])

    def first_non_finite(self) -> str | None:
        bad = (name for name, entry in self.entries.items() if not entry.squares.max() < _LARGEST)
        return next(bad, None)

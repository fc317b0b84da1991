"""Rows of activations to sums, in a worker."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.compute import kernel
from imatrix.formats.header import TensorInfo
from imatrix.matrix import Entry, Floats, Imatrix
from imatrix.pipeline.stats import ChunkStats
from imatrix.workers.messages import returnable

if TYPE_CHECKING:  # The caller asks for `Squares.nbytes`, and never loads the engine.
    from imatrix.engine.graph.record import WeightUse
    from imatrix.engine.graph.routing import Indices, Routing

Rows = NDArray[np.float32]
Shapes = Mapping[str, tuple[int, ...]]

_LARGEST = float(np.finfo(np.float32).max)  # What a file can hold.
# Of each entry, for the even and the odd chunks.
_SAMPLED_MATRICES = 8
_SAMPLED_COLUMNS = 64


class Totals(NamedTuple):
    """Sums that a device has made, with a slice for each matrix."""

    squares: Rows
    sums: Rows
    counts: NDArray[np.int64]


def accumulate(x: Rows, rows: "Indices", squares: Floats, sums: Floats) -> None:
    """Adds x² and x over `rows` to a row each, in float64 throughout."""
    if library := kernel.load():
        library.accumulate(
            x.ctypes.data,
            x.strides[0],
            rows.ctypes.data,
            len(rows),
            x.shape[1],
            squares.ctypes.data,
            sums.ctypes.data,
        )
        return
    for start in range(0, len(rows), 64):  # Few enough to stay in the cache.
        block = x[rows[start : start + 64]].astype(np.float64)
        squares += np.einsum("ij,ij->j", block, block)
        sums += block.sum(axis=0)


class Squares:
    """Sums of x² and x: an entry for each weight, sized as the quantizer wants it."""

    def __init__(self, uses: Iterable["WeightUse"], shapes: Shapes) -> None:
        self.entries: dict[str, Entry] = {}
        for use in uses:
            columns, _, ne2, ne3 = shapes[use.weight]
            size = ne2 * ne3
            # Heads share one count in a file, so slices that are used one by one are not heads.
            per_head = not use.experts and len(set(use.matrices)) == size > 1
            squares, sums = np.ndarray((2, size, columns), float, returnable(16 * size * columns))
            self.entries[use.weight] = Entry(squares, sums, np.zeros(size, np.int64), per_head)
        self._stats = ChunkStats(Imatrix(self.entries))
        self._sampled = dict.fromkeys(self.entries, (np.zeros(1), np.zeros(1, np.int64)))
        self._changed: dict[str, Entry] = {}  # In this batch.

    @staticmethod
    def nbytes(tensor: TensorInfo) -> int:
        return 16 * tensor.matrices * tensor.shape[0]

    def add(self, use: "WeightUse", x: Rows, routing: "Routing") -> None:
        """Takes the rows of one multiplication. They are the engine's, and must not be kept."""
        entry = self._changed[use.weight] = self.entries[use.weight]
        assert entry.sums is not None
        for matrix, rows, _ in routing.groups():
            row = use.matrices[matrix]
            accumulate(x, rows, entry.squares[row], entry.sums[row])
            entry.counts[row] += len(rows)

    def add_totals(self, weight: str, matrices: Sequence[int], totals: Totals) -> None:
        """Takes what a device has summed in place of `add`."""
        entry = self._changed[weight] = self.entries[weight]
        assert entry.sums is not None
        for row, squares, sums, count in zip(matrices, *totals, strict=True):
            entry.squares[row] += squares
            entry.sums[row] += sums
            entry.counts[row] += count

    def end_batch(self, position: int) -> str | None:
        """Names the first weight whose sums are no longer finite, if there is one."""
        added = {}
        changed = self._changed
        self._changed = {}
        for name, entry in changed.items():
            if not entry.squares.max() < _LARGEST:
                return name
            rows = math.ceil(entry.matrices / _SAMPLED_MATRICES)
            squares = entry.squares[::rows, :: entry.columns // _SAMPLED_COLUMNS or 1].copy()
            counts = entry.counts[::rows].copy()
            before = self._sampled[name]
            added[name] = Entry(squares - before[0], None, counts - before[1])
            self._sampled[name] = squares, counts
        (self._stats.odd if position % 2 else self._stats.even).add(Imatrix(added))
        return None

    def stats(self) -> ChunkStats:
        return self._stats

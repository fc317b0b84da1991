"""Sums of x xᵀ: the correlations of a weight's inputs."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.compute import kernel
from imatrix.workers.messages import returnable

_MOST_HELD = 1024
_STRIP = 512
_LONGEST = 5  # Times the median length.

# Adds the outer products of some rows, whose length is a multiple of 32, to a sum.
Gram = Callable[[NDArray[np.float32], NDArray[np.float32]], None]


def _zeros(*shape: int) -> NDArray[np.float32]:
    return np.ndarray(shape, np.float32, returnable(4 * math.prod(shape) or 1))


def shortening(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """A factor for each of a chunk's rows, which leaves none far longer than the usual one.

    A few tokens have inputs thousands of times the usual size. Their error matters little, since a
    norm follows, yet they would rule the correlations at the expense of all other tokens.
    """
    with np.errstate(all="ignore"):  # A chunk that is not finite is left out.
        lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=float))
        longest = _LONGEST * np.median(lengths[lengths > 0]) if (lengths > 0).any() else 1
        return np.asarray(longest / np.maximum(lengths, longest), np.float32)


class Products:
    """An update passes over a whole matrix however few its rows, so an expert's rows wait for more.

    They take at most half the memory of the sums.
    """

    def __init__(self, matrices: int, columns: int, gram: Gram | None = None) -> None:
        self._gram = None if columns % 32 else gram
        self._total = _zeros(matrices, columns, columns)
        self._room = min(columns // 2, _MOST_HELD)
        self._held = _zeros(matrices, self._room, columns)
        self._counts = [0] * matrices

    def add(self, matrix: int, rows: NDArray[np.float32]) -> None:
        if len(rows) >= self._room:
            self._update(matrix, rows)
            return
        if self._counts[matrix] + len(rows) > self._room:
            self._flush(matrix)
        start = self._counts[matrix]
        self._held[matrix, start : start + len(rows)] = rows
        self._counts[matrix] += len(rows)

    def add_total(self, matrix: int, products: NDArray[np.float32]) -> None:
        self._total[matrix] += products

    def total(self) -> NDArray[np.float32]:
        for matrix, total in enumerate(self._total):
            self._flush(matrix)
            for stop in range(kernel.STRIP, len(total), kernel.STRIP):
                strip = slice(stop - kernel.STRIP, stop)
                total[stop:, strip] = total[strip, stop:].T
        return self._total

    def _flush(self, matrix: int) -> None:
        if count := self._counts[matrix]:
            self._update(matrix, self._held[matrix, :count])
            self._counts[matrix] = 0

    def _update(self, matrix: int, rows: NDArray[np.float32]) -> None:
        """The upper triangle alone, in strips, so that no second matrix is needed."""
        total = self._total[matrix]
        if self._gram:
            self._gram(total, rows)
            return
        # A chunk that is not finite is found by its squares, and left out.
        with np.errstate(all="ignore"):
            for start in range(0, len(total), _STRIP):
                strip, rest = slice(start, start + _STRIP), slice(start + _STRIP, None)
                # Apart, since NumPy does half the work for an array times its own transpose.
                total[strip, strip] += rows[:, strip].T @ rows[:, strip]
                total[strip, rest] += rows[:, strip].T @ rows[:, rest]

"""How far the result still is from what endless text of the same kind would give.

The even and the odd chunks give two estimates, a and b, of each importance. Their mean is the
result, and its error is distributed like (a - b) / 2. A sample of the columns is enough to tell.
"""

import math
from collections.abc import Mapping

import numpy as np

from imatrix.analysis.coverage import coverage
from imatrix.collection.tally import Tally
from imatrix.matrix import Entry, Imatrix

_MATRICES, _COLUMNS = 8, 64  # Sampled from each entry.


class Sampler:
    """Gives what each chunk has added to the sampled part of some growing entries."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._views = {}
        for name, entry in entries.items():
            rows, columns = math.ceil(entry.matrices / _MATRICES), entry.columns // _COLUMNS or 1
            self._views[name] = entry.squares[::rows, ::columns], entry.counts[::rows]
        self._before = dict.fromkeys(entries, (np.zeros(1), np.zeros(1, np.int64)))

    def latest(self) -> Imatrix:
        added = {}
        for name, (squares, counts) in self._views.items():
            added[name] = Entry(
                squares - self._before[name][0], None, counts - self._before[name][1]
            )
            self._before[name] = squares.copy(), counts.copy()
        return Imatrix(added)


def error(tally: Tally) -> float | None:
    """The typical relative error of an importance; None until both halves have a chunk."""
    errors = []
    for name in sorted(tally.even.keys() & tally.odd.keys()):
        even, odd = tally.even[name], tally.odd[name]
        seen = (even.counts > 0) & (odd.counts > 0)
        a, b = even.importance[seen], odd.importance[seen]
        if (used := a + b > 0).any():
            errors.append(np.mean(np.abs(a - b)[used] / (a + b)[used]))
    return float(np.mean(errors)) if errors else None


def reached(tally: Tally, tolerance: float, streaming: bool) -> bool:
    """Whether this is a point to judge at, the error is small and the experts are covered."""
    if tally.taken != next_check(max(tally.taken - 1, 0), streaming):
        return False
    left, experts = error(tally), coverage(tally.matrix)
    return left is not None and left <= tolerance and (not experts or experts.covered)


def chunks_needed(chunks: int, error: float, tolerance: float) -> int:
    """In all. The error falls with the square root of the text's length."""
    return math.ceil(chunks * (error / tolerance) ** 2)


def next_check(position: int, streaming: bool) -> int:
    """After how many chunks convergence is next judged.

    At fixed points, so that a run stops at the same one however it was divided or interrupted.
    Streaming reads the whole model between two of them, and so has fewer.
    """
    if streaming:
        return max(32, 1 << position.bit_length())
    step = max(4, (1 << position.bit_length()) // 16)
    return max(8, (position // step + 1) * step)

"""The time that a running release has taken, and the time that it has left."""

import collections
import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping

from imatrix import progress

#: A kind of work, such as "refine", and the name of the step that it is for.
Piece = tuple[str, str]

# Finished work that was this share of the whole counts as much as the estimates do.
_EVEN_TRUST = 0.02
# A bar that has run for this share of its step's time knows better than the estimate.
_BAR_TRUST = 0.25


class Timetable:
    """The estimates are corrected by the steps that have finished, those of their kind foremost."""

    def __init__(self, estimates: Mapping[Piece, float]) -> None:
        #: Of the work that has not begun.
        self.waiting = dict(estimates)
        #: By kind.
        self.spent: dict[str, float] = collections.defaultdict(float)
        self._prior = _EVEN_TRUST * sum(estimates.values()) or 1.0
        self._finished: list[tuple[str, float, float]] = []  # The kind, the estimate, the truth.

    @contextlib.contextmanager
    def doing(self, kind: str, steps: Iterable[str], resumed: bool = False) -> Iterator[None]:
        """Its bars show the time left for the whole. `resumed` work corrects no estimate."""
        estimate = sum(self.waiting.pop((kind, step), 0.0) for step in steps)
        expected = estimate * self._correction(kind)
        later = self.seconds_waiting()
        started = time.monotonic()

        def seconds_left(bar_spent: float, bar_left: float | None) -> float:
            left = max(0.0, expected - (time.monotonic() - started))
            if bar_left is not None:
                trust = min(1.0, bar_spent / (_BAR_TRUST * expected)) if expected else 1.0
                left += trust * (bar_left - left)
            return left + later

        with progress.part_of_a_whole(seconds_left):
            yield
        seconds = time.monotonic() - started
        self.spent[kind] += seconds
        if estimate and not resumed:
            self._finished.append((kind, estimate, seconds))

    def share_out(self, kinds: Iterable[str], machines: int) -> None:
        """So many will do these kinds of work, each step on one of them."""
        for kind in kinds:
            pieces = [piece for piece in self.waiting if piece[0] == kind]
            for piece in pieces:
                self.waiting[piece] /= min(machines, len(pieces))

    def seconds_waiting(self) -> float:
        return sum(each * self._correction(kind) for (kind, _), each in self.waiting.items())

    def _correction(self, kind: str) -> float:
        factor = 1.0
        for finished in (self._finished, [each for each in self._finished if each[0] == kind]):
            estimated = self._prior + sum(estimate for _, estimate, _ in finished)
            factor = (factor * self._prior + sum(truth for *_, truth in finished)) / estimated
        return factor

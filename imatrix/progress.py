"""Progress: a bar on a terminal, an occasional plain line elsewhere, or calls to a function."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

LINE_SECONDS = 15.0


class ProgressReport(NamedTuple):
    """What a function given as `progress` is called with, possibly from another thread."""

    description: str
    done: float
    total: float | None
    unit: str


Reporting = bool | Callable[[ProgressReport], object]
#: The seconds left for some whole, from those that a bar has spent and, if known, has left.
SecondsLeft = Callable[[float, float | None], float]

_whole: ContextVar[SecondsLeft | None] = ContextVar("whole", default=None)


@contextlib.contextmanager
def part_of_a_whole(seconds_left: SecondsLeft) -> Iterator[None]:
    """The bars that this thread makes in the block also show the time left for the whole."""
    token = _whole.set(seconds_left)
    try:
        yield
    finally:
        _whole.reset(token)


def duration(seconds: float) -> str:
    """With no more digits than an estimate deserves."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class Progress:
    def __init__(
        self, to: Reporting, description: str, total: float | None = None, unit: str = "tok"
    ) -> None:
        self._callback = to if callable(to) else None
        self._printing = bool(to) and not callable(to) and sys.stderr is not None
        self._description = description
        self.total = total
        self._unit = unit
        self._done: float = 0
        self._text = ""
        self._whole = _whole.get()
        self._under_bar = ""
        # When, and how far. The time before it is mostly that of starting, which does not recur.
        self._first_advance: tuple[float, float] | None = None
        self._bars: list[Any] = []  # The figures, and under them the text, which would be cut off.
        self._started = self._last_line = time.monotonic()
        self._done_at_last_line: float = 0

    def __enter__(self) -> Self:
        self._started = self._last_line = time.monotonic()
        if self._printing and sys.stderr.isatty():
            self._add_bar(desc=self._description, total=self.total, unit=self._unit, smoothing=0.1)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for bar in reversed(self._bars):
            bar.close()
        if not (self._bars or error) and self._done != self._done_at_last_line:
            self._write_line()

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        if amount > 0 and not self._first_advance:
            self._first_advance = time.monotonic(), self._done
        if self._callback:
            self._callback(ProgressReport(self._description, self._done, self.total, self._unit))
        elif self._bars:
            self._bars[0].total = self.total
            self._bars[0].update(amount)
            self._write_under_bar()
        elif time.monotonic() - self._last_line >= LINE_SECONDS:
            self._write_line()

    def show(self, text: str) -> None:
        """Puts `text` after the figures."""
        self._text = text
        if self._bars:
            self._write_under_bar()

    def _remarks(self) -> str:
        if not self._whole:
            return self._text
        spent = 0.0
        left = None
        if self._first_advance:
            then, done_then = self._first_advance
            spent = time.monotonic() - then
            if self.total is not None and done_then < self._done <= self.total:
                left = spent * (self.total - self._done) / (self._done - done_then)
        whole = f"about {duration(self._whole(spent, left))} left in all"
        return f"{self._text}, {whole}" if self._text else whole

    def _write_under_bar(self) -> None:
        remarks = self._remarks()
        if remarks == self._under_bar:
            return
        self._under_bar = remarks
        if len(self._bars) == 1:
            self._add_bar(bar_format="{desc}", leave=False)
        self._bars[1].set_description_str(remarks)

    @property
    def _scaled(self) -> bool:
        """Whether to write 12.3k. Files and tensors are few, and "3.00 files" would look odd."""
        return self.total is None or self.total >= 1000

    def _add_bar(self, **layout: Any) -> None:
        from tqdm import tqdm

        self._bars.append(tqdm(unit_scale=self._scaled, dynamic_ncols=True, **layout))

    def _write_line(self) -> None:
        if not self._printing:
            return
        from tqdm import tqdm

        self._last_line = time.monotonic()
        self._done_at_last_line = self._done
        known = self.total is not None and self.total >= self._done
        figures = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}" if known else "{n_fmt} [{elapsed}"
        line = tqdm.format_meter(
            self._done,
            (self.total or 0) if known else 0,
            self._last_line - self._started,
            prefix=self._description,
            unit=self._unit,
            unit_scale=self._scaled,
            postfix=self._remarks() or None,
            bar_format="{desc}: " + figures + ", {rate_fmt}{postfix}]",
        )
        with contextlib.suppress(OSError, ValueError):  # The work matters more than its report.
            print(line, file=sys.stderr, flush=True)

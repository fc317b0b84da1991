"""Progress: a bar on a terminal, an occasional plain line elsewhere, or calls to a function."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

LINE_SECONDS = 15.0


class ProgressReport(NamedTuple):
    """What a function given as `progress` is called with, possibly from another thread."""

    description: str
    done: float
    total: float | None
    unit: str


Reporting = bool | Callable[[ProgressReport], object]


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
        if self._callback:
            self._callback(ProgressReport(self._description, self._done, self.total, self._unit))
        elif self._bars:
            self._bars[0].total = self.total
            self._bars[0].update(amount)
        elif time.monotonic() - self._last_line >= LINE_SECONDS:
            self._write_line()

    def show(self, text: str) -> None:
        """Puts `text` after the figures."""
        self._text = text
        if len(self._bars) == 1:
            self._add_bar(bar_format="{desc}", leave=False)
        if self._bars:
            self._bars[1].set_description_str(text)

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
            postfix=self._text or None,
            bar_format="{desc}: " + figures + ", {rate_fmt}{postfix}]",
        )
        with contextlib.suppress(OSError, ValueError):  # The work matters more than its report.
            print(line, file=sys.stderr, flush=True)

"""Progress on standard error: a bar on a terminal, an occasional plain line elsewhere."""

import sys
import time
from typing import Any, Self

LINE_SECONDS = 15.0


class Progress:
    def __init__(
        self, enabled: bool, description: str, total: float | None = None, unit: str = "tok"
    ) -> None:
        self._enabled = enabled and sys.stderr is not None
        self._description = description
        self._total = total
        self._unit = unit
        self._done: float = 0
        self._text = ""
        self._bar: Any = None
        self._started = self._last_line = time.monotonic()
        self._done_at_last_line: float = 0

    def __enter__(self) -> Self:
        self._started = self._last_line = time.monotonic()
        if self._enabled and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._description,
                total=self._total,
                unit=self._unit,
                unit_scale=self._scaled,
                dynamic_ncols=True,
                smoothing=0.1,
            )
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._enabled and error is None and self._done != self._done_at_last_line:
            self._write_line()

    @property
    def total(self) -> float | None:
        return self._total

    @total.setter
    def total(self, total: float | None) -> None:
        self._total = total
        if self._bar is not None:
            self._bar.total = total

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif self._enabled and time.monotonic() - self._last_line >= LINE_SECONDS:
            self._write_line()

    def show(self, text: str) -> None:
        """Put `text` after the figures."""
        self._text = text
        if self._bar is not None:
            self._bar.set_postfix_str(text)

    @property
    def _scaled(self) -> bool:
        """Whether to write 12.3k. Files and tensors are few, and "3.00 files" would look odd."""
        return self._total is None or self._total >= 1000

    def _write_line(self) -> None:
        from tqdm import tqdm

        self._last_line, self._done_at_last_line = time.monotonic(), self._done
        known = self._total is not None and self._total >= self._done
        figures = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}" if known else "{n_fmt} [{elapsed}"
        line = tqdm.format_meter(
            self._done,
            (self._total or 0) if known else 0,
            self._last_line - self._started,
            prefix=self._description,
            unit=self._unit,
            unit_scale=self._scaled,
            postfix=self._text or None,
            bar_format="{desc}: " + figures + ", {rate_fmt}{postfix}]",
        )
        print(line, file=sys.stderr, flush=True)

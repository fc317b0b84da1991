"""Tables for a terminal, Markdown and CSV. A page takes the same `Table`."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from imatrix.report.text import figure, printable

# What Markdown reads as markup, or turns into a link. An underscore within a word is neither.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!#:@]|(?<![^\W_])_|_(?![^\W_])|(?i:(?<=www))\.")
_FORMULA = ("=", "+", "-", "@")


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    left: int = 1
    """So many columns hold text, and the others figures."""

    def cells(self) -> list[list[str]]:
        return [[_spelled(value) for value in row] for row in self.rows]

    def markdown(self) -> str:
        """The cells are Markdown already, so put users' text through `markdown_text`."""
        rule = [":--" if index < self.left else "--:" for index in range(len(self.headers))]
        return "\n".join(f"| {' | '.join(row)} |" for row in (self.headers, rule, *self.cells()))

    def csv(self) -> str:
        """With every figure in full."""
        file = io.StringIO()
        csv.writer(file).writerows(map(_inert, row) for row in (self.headers, *self.rows))
        return file.getvalue()


class TerminalLayout:
    """Columns fitted to `room` characters, so that each row can be printed as it comes.

    Where room is short, the column with the highest rank goes first, and those of rank 0 stay.
    Before one of rank 1 goes, long texts get a line of their own. A figure is never cut.
    """

    def __init__(self, table: Table, ranks: Sequence[int], room: int | None) -> None:
        """The rows of `table` only set the widths."""
        columns = zip(table.headers, *table.cells(), strict=True)
        widths = {index: max(map(cell_len, column)) for index, column in enumerate(columns)}

        def fits(rank: float) -> bool:
            needed = sum(width + 2 for index, width in widths.items() if ranks[index] <= rank)
            return room is None or needed - 2 <= room

        for index in sorted(range(table.left), key=lambda index: -widths[index]):
            if not fits(1):
                widths[index] = cell_len(table.headers[index])
        for index in sorted(widths, key=lambda index: -ranks[index]):
            if ranks[index] and not fits(math.inf):
                del widths[index]
        self._widths = widths
        self._left = table.left
        self.hidden = [header for index, header in enumerate(table.headers) if index not in widths]

    def line(self, row: Sequence[object]) -> str:
        line = ""
        end = 0
        for index, width in self._widths.items():
            cell = _spelled(row[index])
            gap = " " * (width - cell_len(cell))
            end += width + 2
            if index >= self._left:
                line += f"{gap}{cell}  "
            elif cell_len(cell) <= width:
                line += f"{cell}{gap}  "
            else:
                line += f"{cell}\n{' ' * end}"
        return line.rstrip()


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is, in a table too."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _spelled(value: object) -> str:
    return figure(value) if value is None or isinstance(value, float) else printable(value)


def _inert(value: object) -> object:
    """A spreadsheet would run a cell that begins like a formula."""
    if isinstance(value, str):
        return printable(f"'{value}" if value.lstrip().startswith(_FORMULA) else value)
    return None if isinstance(value, float) and math.isnan(value) else value


def cell_len(text: str) -> int:
    from rich import cells  # Only now, to keep --help fast.

    return cells.cell_len(text)

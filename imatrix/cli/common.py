"""What the commands share: option types, and printing that keeps a file's text as text."""

import enum
import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from imatrix.matrix import Imatrix


class OutputFormat(enum.StrEnum):
    gguf = "gguf"
    dat = "dat"


ImatrixFile = Annotated[Path, typer.Argument(metavar="FILE", help="A GGUF or .dat imatrix.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
OutputFormatOption = Annotated[
    OutputFormat | None,
    typer.Option(
        "--output-format", metavar="FORMAT", help="gguf or dat. Default: by the output's suffix."
    ),
]
DatChunkSize = Annotated[
    int | None,
    typer.Option(
        "-c",
        "--ctx-size",
        min=1,
        metavar="N",
        help="Tokens per chunk of a .dat input, which does not record it. "
        "Default: that of a GGUF input, else 512.",
    ),
]


def printable(text: object) -> str:
    """`text` with control codes, line ends and other invisible characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: object = "", *, indent: int | None = None) -> None:
    """Print one line of a result. With `indent`, it wraps at the terminal's edge."""
    line, width = printable(text), terminal_width()
    if indent is not None and width and width > 2 * indent:
        line = textwrap.fill(line, width, subsequent_indent=" " * indent, break_on_hyphens=False)
    print(line)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def report_saved(
    matrix: "Imatrix", output: Path, output_format: str, as_json: bool, **more: object
) -> None:
    if as_json:
        counts = {"entries": len(matrix), "chunks": matrix.chunk_count}
        print_json({"output": output, "format": output_format, **counts, **more})
    else:
        entries = counted(len(matrix), "entry", "entries")
        say(f"Wrote {output}: {entries} from {counted(matrix.chunk_count, 'chunk')}.")


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(_plain(result), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def figure(value: float | None, digits: int = 4) -> str:
    """A number to so many significant digits, or a dash where it is undefined."""
    if value is None or math.isnan(value):
        return "-"
    if 10**digits <= abs(value) < 10 ** (digits + 3):
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def terminal_width() -> int | None:
    """None where output goes to a file or a pipe, which has room for everything."""
    if sys.stdout.isatty() or "COLUMNS" in os.environ:
        return shutil.get_terminal_size().columns
    return None


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    left: int = 1,
    keep: int | None = None,
) -> list[str]:
    """Print a table whose first `left` columns are text, and the others figures.

    Columns after the first `keep` are dropped from the right until the table fits the terminal.
    Returns the headers of those.
    """
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) + 2 for column in zip(headers, *cells, strict=True)]
    room = terminal_width() or sum(widths)
    shown = len(headers)
    while keep is not None and shown > keep and sum(widths[:shown]) - 2 > room:
        shown -= 1
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers[:shown]):
        text = index < left
        table.add_column(
            Text(header), justify="left" if text else "right", no_wrap=not text, overflow="fold"
        )
    for row in cells:
        table.add_row(*map(Text, row[:shown]))  # A Text is never read as markup.
    # Text may fold, but a figure is never cut. Without a height, rich may assume 80 columns.
    least = sum(min(width, 12) for width in widths[:left]) + sum(widths[left:shown]) - 2
    Console(width=max(room, least), height=25, highlight=False).print(table)
    return list(headers[shown:])


def _cell(value: object) -> str:
    return figure(value) if value is None or isinstance(value, float) else printable(value)

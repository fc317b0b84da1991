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

from imatrix.report.tables import Table, TerminalLayout
from imatrix.report.text import counted as counted, figure as figure, printable as printable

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


def say(text: object = "", *, indent: int | None = None) -> None:
    """Print one line of a result. With `indent`, it wraps at the terminal's edge."""
    line = printable(text)
    width = terminal_width()
    if indent is not None and width and width > 2 * indent:
        line = textwrap.fill(line, width, subsequent_indent=" " * indent, break_on_hyphens=False)
    print(line)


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
    table = Table(headers, list(rows), left)
    ranks = [0 if keep is None or index < keep else index + 2 for index in range(len(headers))]
    layout = TerminalLayout(table, ranks, terminal_width())
    for row in (headers, *table.rows):
        print(layout.line(row))
    return layout.hidden

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import imatrix
from imatrix.cli.common import Json, counted, figure, print_json, print_table, say


def compare(
    first: Annotated[Path, typer.Argument(metavar="FILE", help="A GGUF or .dat imatrix.")],
    second: Annotated[
        Path, typer.Argument(metavar="REFERENCE", help="Distances are relative to this one.")
    ],
    top: Annotated[
        int,
        typer.Option("--top", min=0, metavar="N", help="List the N most different; 0 lists all."),
    ] = 15,
    html: Annotated[
        Path | None,
        typer.Option("--html", metavar="PAGE", help="Also write a page that charts the distances."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how far two imatrices differ, and where.

    An entry's distance is the L1 distance of the importances over the L1 norm of the reference's.
    """
    from imatrix.tools.compare import some_of, table

    result = imatrix.compare(first, second, html=html)
    if as_json:
        print_json(asdict(result) | {"html": html})
        return
    say(
        f"{counted(len(result.entries), 'entry', 'entries')} in both. Distance: "
        f"median {figure(result.median_distance)}, largest {figure(result.max_distance)}."
    )
    for path, names in ((first, result.only_in_first), (second, result.only_in_second)):
        if names:
            say(f"Only in {path}: {some_of(names)}.")
    odd = [entry for entry in result.entries if entry.note]
    for entry in odd[: top or None]:
        say(f"{entry.name} cannot be compared: {entry.note}.")
    if 0 < top < len(odd):
        say(f"Nor can {len(odd) - top} more.")
    different = [entry for entry in result.entries if entry.distance and not entry.note]
    if different:
        say()
        headers, rows, _ = table(different[: top or None])
        print_table(headers, rows)
        if 0 < top < len(different):
            say(f"{len(different) - top} more differ less; --top 0 lists all.")
    if html:
        say(f"Wrote {html}.")

"""`imatrix corpus`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from imatrix.cli.common import Json, print_json, print_table, say
from imatrix.cli.flags import Files, with_options
from imatrix.units import byte_size


@with_options("corpus")
def corpus(
    model: Annotated[
        str,
        typer.Option("-m", "--model", metavar="MODEL", help="Only its vocabulary is loaded."),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="TEXT", help="Where the text goes.")
    ],
    *,
    files: Files = None,
    json: Json = False,
    options: dict[str, Any],
) -> None:
    """Write the calibration text exactly as a model gets it."""
    from imatrix.tools.corpus import write_corpus

    result = write_corpus(model, output, files=files or (), progress=True, **options)
    if json:
        print_json(asdict(result))
        return
    rows = [(s.name, f"{s.documents:,}", f"{s.tokens:,}", f"{s.skipped:,}") for s in result.sources]
    print_table(("Source", "Documents", "Tokens", "Skipped"), rows)
    for source in result.sources:
        changes = [f"{count} where {change}" for change, count in source.changed.items()]
        for phrase in source.losses() + changes:
            say(f"{source.name}: {phrase}.", indent=2)
    say(f"Wrote {output}: {result.tokens:,} tokens, {byte_size(result.bytes)}.")

from pathlib import Path
from typing import Annotated

import typer

import imatrix
from imatrix.cli.common import DatChunkSize, Json, OutputFormatOption, report_saved


def _weights(texts: list[str] | None) -> list[float] | None:
    if not texts:
        return None
    percent = {text.endswith("%") for text in texts}
    if len(percent) > 1:
        raise typer.BadParameter("write all with % or all without", param_hint="--weight")
    try:
        return [float(text.removesuffix("%")) for text in texts]
    except ValueError:
        raise typer.BadParameter(
            "give it once for each file, as a number such as 0.7 or 70%", param_hint="--weight"
        ) from None


def merge(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="GGUF or .dat imatrices of one model.")
    ],
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="OUT", help="The result; it may be an input too."),
    ],
    weight: Annotated[
        list[str] | None,
        typer.Option(
            "--weight",
            metavar="W",
            help="A file's share of the result, whatever its number of tokens: once for each "
            "file, in order. Default: every token counts the same.",
        ),
    ] = None,
    union: Annotated[
        bool,
        typer.Option("--union", help="Allow different sets of entries, and other fine-tunes."),
    ] = False,
    chunk_size: DatChunkSize = None,
    output_format: OutputFormatOption = None,
    as_json: Json = False,
) -> None:
    """Add imatrix files into one."""
    from imatrix.formats import file_kinds
    from imatrix.formats.convert import note_dat_losses
    from imatrix.formats.imatrices import format_of
    from imatrix.formats.shards import missing_shards
    from imatrix.store.outputs import claiming

    weights = _weights(weight)
    written_as = format_of(output, output_format)
    with claiming(output, file_kinds.IMATRIX):
        total = imatrix.merge(
            files, weights=weights, union=union, chunk_size=chunk_size, progress=True
        )
        total.save(output, written_as)
    if written_as == "dat":
        note_dat_losses(total)
    gaps = missing_shards(total.metadata)
    report_saved(total, output, written_as, as_json, inputs=files, missing_shards=gaps)

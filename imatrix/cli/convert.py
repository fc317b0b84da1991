from pathlib import Path
from typing import Annotated

import typer

import imatrix
from imatrix.cli.common import DatChunkSize, ImatrixFile, Json, OutputFormatOption, report_saved


def convert(
    file: ImatrixFile,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT", help="The file to write.")
    ],
    model: Annotated[
        str | None,
        typer.Option(
            "-m",
            "--model",
            metavar="MODEL",
            help="Tell the experts and heads apart by this model. Only its header is read.",
        ),
    ] = None,
    chunk_size: DatChunkSize = None,
    output_format: OutputFormatOption = None,
    as_json: Json = False,
) -> None:
    """Convert an imatrix between GGUF and the legacy .dat format."""
    from imatrix.formats.convert import dat_losses
    from imatrix.formats.imatrices import format_of

    written_as = format_of(output, output_format)
    matrix = imatrix.convert(
        file, output, model=model, output_format=written_as, chunk_size=chunk_size, progress=True
    )
    lost = dat_losses(matrix) if written_as == "dat" else []
    report_saved(matrix, output, written_as, as_json, lost=lost)

import contextlib
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imatrix.cli.common import Json, counted, print_json, print_table, say
from imatrix.cli.flags import with_options
from imatrix.units import byte_size

if TYPE_CHECKING:
    from imatrix.workflows.release.results import Release, Schedule, ScheduledFile

_SPLIT = "Write a larger model in parts with at most SIZE of tensors each. Default: 48G."


@with_options(
    "release",
    threads={"min": 1},
    split_max_size={"help": _SPLIT},
    prune_layers={"hidden": True},
    chunks={"help": "Calibrate on at most N chunks. Default: all."},
)
def release(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A GGUF model, a folder of safetensors, or OWNER/REPO on the Hub.",
        ),
    ],
    options: dict[str, Any],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FOLDER", help="Where the release goes.")
    ],
    types: Annotated[
        list[str] | None,
        typer.Option(
            "--type",
            metavar="TYPE",
            help="A type to make, as in llama-quantize; repeatable. Default, unless there is a "
            "--size: the 18 usual ones from IQ2_M to Q8_0.",
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option(
            "--size",
            metavar="SIZE",
            help="Plan a file of this size, such as 22G, 4.5bpw or Q4_K_M; repeatable.",
        ),
    ] = None,
    refine: Annotated[
        bool,
        typer.Option("--refine", help="Refine each file: slower, and better at the same size."),
    ] = False,
    imatrix: Annotated[
        str | None,
        typer.Option("--imatrix", metavar="FILE", help="Use this imatrix, and collect none."),
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "-f",
            "--file",
            metavar="TEXT",
            help="Calibration text: a file, a folder or hf://datasets/OWNER/REPO[/FILE]; "
            "repeatable, each with its own text options after it. Default: the built-in corpus.",
        ),
    ] = None,
    test_files: Annotated[
        list[str] | None,
        typer.Option(
            "--test-file",
            metavar="TEXT",
            help="Text to measure the files on, which takes no part in calibrating; repeatable. "
            "Default: a built-in text.",
        ),
    ] = None,
    test_chunks: Annotated[
        int | None,
        typer.Option(
            "--test-chunks", metavar="N", min=1, help="Measure on at most N chunks. Default: all."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show the files and the disk that they take.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make a folder of quantized models, measured, with a model card for the Hub."""
    from imatrix.workflows.release import run

    def show(schedule: "Schedule") -> None:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            _print_schedule(schedule)

    options |= {"sizes": sizes, "refine": refine, "imatrix": imatrix, "files": files}
    options |= {"test_files": test_files, "test_chunks": test_chunks, "dry_run": dry_run}
    result = run.release(model, output, types, on_schedule=show, progress=True, **options)
    if as_json:
        described = asdict(result)
        print_json({**described.pop("schedule"), **described, "dry_run": dry_run})
    elif dry_run:
        say("Dry run: nothing was written.")
    else:
        _print_summary(result)


def _print_schedule(schedule: "Schedule") -> None:
    def row(file: "ScheduledFile") -> list[object]:
        parts = f" ({file.parts} parts)" if file.parts > 1 else ""
        size = byte_size(file.bytes) if file.bytes else None
        return [file.name + parts, "keep" if file.done else "make", size]

    print_table(["File", "To do", "Size"], map(row, schedule.files), left=2)
    if schedule.rough:
        download = schedule.download_bytes
        first = f"downloaded ({byte_size(download)})" if download else "converted"
        say(f"The sizes are rough, since the model has yet to be {first}.", indent=2)
    needed, free = byte_size(schedule.disk_bytes), byte_size(schedule.free_bytes)
    if schedule.disk_bytes:
        say(f"This takes about {needed} of disk, and {schedule.folder} has {free} free.", indent=2)


def _print_summary(result: "Release") -> None:
    from imatrix.workflows.release.card import figures

    size, *rest = figures(result.models[0].cosine is not None)
    rows = [
        [m.label, size.cell(m), f"{m.bits_per_weight:.2f}", *(column.cell(m) for column in rest)]
        for m in result.models
    ]
    say()
    print_table(["Model", "Size", "Bits", *(column.header for column in rest)], rows, keep=4)
    kept = sum(file.done for file in result.schedule.files if file.kind == "model")
    made = counted(len(result.models) - kept, "model") + (f" and kept {kept}" if kept else "")
    say(f"Made {made}. The card is {result.card}.", indent=2)
    say("Nothing was uploaded. To publish the folder, run:")
    print(f"  {result.upload}")  # It is quoted for a terminal already.

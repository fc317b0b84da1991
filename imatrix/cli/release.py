import contextlib
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import imatrix
from imatrix.cli.common import Json, counted, print_json, print_table, say
from imatrix.cli.flags import with_options
from imatrix.progress import duration
from imatrix.units import byte_size

if TYPE_CHECKING:
    from imatrix.workflows.release.results import Release, Schedule, ScheduledFile

_SPLIT = "Write a larger model in parts with at most SIZE of tensors each. Default: 195G."
_STEPS = {
    "collect": "Collecting the imatrix",
    "measure": "Measuring for the plans",
    "check": "Checking the plans",
    "quantize": "Quantizing",
    "refine": "Refining",
    "evaluate": "Evaluating",
    "compare": "Standard files to compare with",
}


@with_options(
    "release",
    threads={"min": 1},
    split_max_size={"help": _SPLIT},
    prune_layers={"hidden": True},
    ray={"help": "Collect and make the files on this Ray cluster; local starts one."},
    chunks={"help": "Calibrate on at most N chunks. Default: all."},
)
def release(
    options: dict[str, Any],
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="A GGUF model, a folder of safetensors, or OWNER/REPO on the Hub.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FOLDER", help="Where the release goes."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a folder of quantized models, measured, with a model card for the Hub."""
    if "config" not in options and (model is None or output is None):
        raise typer.BadParameter("give MODEL and -o FOLDER, or a --config that has them")

    def show(schedule: "Schedule") -> None:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            _print_schedule(schedule)

    result = imatrix.release(model, output, on_schedule=show, progress=True, **options)
    dry_run = result.card is None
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
    needed = byte_size(schedule.disk_bytes)
    free = byte_size(schedule.free_bytes)
    if schedule.disk_bytes:
        say(f"This takes about {needed} of disk, and {schedule.folder} has {free} free.", indent=2)
    if seconds := schedule.estimated_seconds:
        say()
        print_table(["Step", "Time"], [[_STEPS[k], duration(each)] for k, each in seconds.items()])
        after = ", once it has the model" if schedule.rough else ""
        say(f"This machine needs about {duration(sum(seconds.values()))}{after}.", indent=2)


def _print_summary(result: "Release") -> None:
    from imatrix.workflows.release.card import figures, standard_cell

    size, *rest = figures(result.models[0].cosine is not None)
    rows = [
        [m.tag, size.cell(m), f"{m.bits_per_weight:.2f}", *(column.cell(m) for column in rest)]
        for m in result.models
    ]
    headers = ["Model", "Size", "Bits", *(column.header for column in rest)]
    keep = 4
    if any(model.standard for model in result.models):
        headers.insert(keep, "Standard file")
        for row, model in zip(rows, result.models, strict=True):
            row.insert(keep, standard_cell(model) or "-")
        keep += 1
    say()
    print_table(headers, rows, keep=keep)
    kept = sum(file.done for file in result.schedule.files if file.kind == "model")
    made = counted(len(result.models) - kept, "model") + (f" and kept {kept}" if kept else "")
    say(f"Made {made}. The card is {result.card}.", indent=2)
    if broken := [model.tag for model in result.models if model.broken]:
        say(f"Broken, and left out of the card and the upload: {', '.join(broken)}.", indent=2)
    if result.uploaded_to:
        say(f"{'The rest' if broken else 'All of it'} is in {result.uploaded_to}.", indent=2)
        return
    say("Nothing was uploaded. To publish the folder, run:")
    print(f"  {result.upload}")  # It is quoted for a terminal already.

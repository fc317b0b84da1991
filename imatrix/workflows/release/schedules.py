"""What a release will make and the disk that takes, before any of it is made."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from huggingface_hub import constants

from imatrix.errors import OutputError
from imatrix.store.outputs import free_bytes, nearest_existing, require_room
from imatrix.workflows.release import estimates, file_names, guesses
from imatrix.workflows.release.inventory import PRIVATE, Inventory, Step
from imatrix.workflows.release.order import Order
from imatrix.workflows.release.results import Schedule, ScheduledFile, Workload
from imatrix.workflows.release.sources import Source, StandIns
from imatrix.workflows.release.steps import Steps
from imatrix.workflows.release.timetable import Piece

_LARGE = ("model", "projector")


def exact(
    order: Order,
    steps: Steps,
    inventory: Inventory,
    workload: Workload,
    times: Mapping[Piece, float],
) -> Schedule:
    files = []
    staying: list[Step] = []
    passing: list[Step] = []  # Each is deleted before the next is made.
    freed = 0
    for kind, step in steps.with_files():
        nbytes = step.nbytes
        parts = len(step.files)
        if done := steps.is_done(step):
            paths = steps.paths(step)
            parts = len(paths)
            nbytes = inventory.facts(step)["bytes"] if not paths[0].exists() else _size(paths)
            if order.options.deletes and kind in _LARGE and not steps.is_in_place(step):
                freed += _size(paths)
        elif order.options.deletes and kind in _LARGE:
            passing.append(step)
        else:
            staying.append(step)
        files.append(ScheduledFile(step.files[0], kind, nbytes, done, parts))

    def lacking(step: Step) -> int:
        # A file that is made again stays until its successor is whole, so it frees nothing in time.
        return max(0, step.nbytes - inventory.bytes_begun(step))

    passing_bytes = [0, *map(lacking, passing)]
    passing_bytes += [m.making.nbytes for m in steps.models if steps.lacks_standard(m)]
    needed = sum(map(lacking, staying)) + max(passing_bytes)
    if not inventory.is_done(steps.base):
        needed += max(0, workload.base_bytes - inventory.bytes_begun(steps.base))
    refined = [m.making for m in steps.models if m.wanted.refined and not steps.is_done(m.making)]
    if refined:
        needed += max(0, steps.refining_bytes() - max(map(inventory.bytes_begun, refined)))
    return Schedule(
        inventory.folder,
        files,
        max(0, needed - freed),
        free_bytes(inventory.folder),
        estimated_seconds=estimates.by_kind(times),
    )


def rough(
    order: Order, source: Source, stand_ins: StandIns, rehearsed: Schedule | None
) -> Schedule:
    """For a model that is not at hand. `rehearsed` is its stand-in's schedule, if it has one."""
    name = file_names.prefix(source.name)
    folder = order.folder
    if rehearsed and stand_ins.model:
        files = rehearsed.files
        needed = rehearsed.disk_bytes
        converted = stand_ins.model.stat().st_size
    else:
        files = guesses.files(order, source, stand_ins.projectors)
        sizes = [file.bytes for file in files]
        needed = max(sizes) if order.options.deletes else sum(sizes)
        converted = guesses.converted_bytes(source)
    if not order.options.deletes:
        # A file that is there may be kept. The exact schedule tells, once there are weights.
        needed -= sum(file.bytes for file in files if os.path.lexists(folder / file.name))
    if source.converter:
        needed += converted
        if not source.projectors:
            needed += _size(stand_ins.projectors)
    download = source.bytes_to_download()
    cache = Path(constants.HF_HUB_CACHE)
    if nearest_existing(cache).stat().st_dev == nearest_existing(folder).stat().st_dev:
        needed += download
    else:
        require_room(cache, download, f"Downloading {name}", "set HF_HOME to another folder")
    seconds = rehearsed.estimated_seconds if rehearsed else None
    free = free_bytes(folder)
    return Schedule(folder, files, needed, free, download, rough=True, estimated_seconds=seconds)


def require_fit(schedule: Schedule) -> None:
    remedy = "name fewer types with --type, add --upload, or choose another folder"
    require_room(schedule.folder, schedule.disk_bytes, "The release", remedy)


def require_writable(folder: Path) -> None:
    if "\0" in str(folder):
        raise OutputError(f"{str(folder)!r} is not a folder's name; choose another output.")
    nearest = nearest_existing(folder / PRIVATE)
    if not nearest.is_dir():
        raise OutputError(f"{nearest} is no folder; choose another output.")
    for place in (nearest, nearest_existing(folder)):
        if not os.access(place, os.W_OK):
            raise OutputError(f"{place} is read-only; choose another output.")


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())

"""What a release will make and the disk that takes, before any of it is made."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants

from imatrix.errors import OutputError
from imatrix.formats import names
from imatrix.ggml_types import BLOCKS, TENSOR_TYPES
from imatrix.store.outputs import free_bytes, nearest_existing, require_room
from imatrix.workflows.release.inventory import PRIVATE, Inventory, Step
from imatrix.workflows.release.order import Order, Wanted
from imatrix.workflows.release.results import Schedule, ScheduledFile
from imatrix.workflows.release.sources import Source
from imatrix.workflows.release.steps import Steps, imatrix_name, recipe_name, sensitivities_name

# The commonest type in the mixtures whose names do not say it.
_MOSTLY = {"IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S", "MXFP4_MOE": "MXFP4"}
_BITS_FOR_THE_REST = 0.5  # A mixture gives some tensors a larger type.


def exact(steps: Steps, inventory: Inventory) -> Schedule:
    files, pending = [], list[Step]()
    for kind, step in steps.with_files():
        paths, nbytes = [inventory.folder / name for name in step.files], step.nbytes
        if done := steps.is_done(step):
            paths = steps.paths(step)
            nbytes = sum(path.stat().st_size for path in paths)
        else:
            pending.append(step)
        files.append(ScheduledFile(paths[0].name, kind, nbytes, done, len(paths)))
    if not inventory.is_done(steps.base):
        pending.append(steps.base)
    # A file that is made again stays until its successor is whole, so it frees nothing in time.
    needed = sum(max(0, step.nbytes - inventory.bytes_begun(step)) for step in pending)
    refined = (model.making for model in steps.models if model.wanted.refined)
    if begun := [inventory.bytes_begun(step) for step in refined if step in pending]:
        needed += max(0, steps.refining_bytes() - max(begun))
    return Schedule(inventory.folder, files, needed, free_bytes(inventory.folder))


def rough(order: Order, source: Source, folder: Path) -> Schedule:
    """For a model whose header cannot be read yet. What an earlier run left is not counted."""
    name, weights = source.name, source.count_weights()
    files = [ScheduledFile(imatrix_name(name), "imatrix", 0)]
    if planned := [each.tag for each in order.wanted if each.size]:
        files.append(ScheduledFile(sensitivities_name(name), "sensitivities", 0))
        files += [ScheduledFile(recipe_name(name, label), "recipe", 0) for label in planned]
    for each in order.wanted:
        nbytes = _guess(each, weights) or source.nbytes
        files.append(ScheduledFile(names.file_name(name, each.tag), "model", nbytes))
    for file in source.projectors:
        files.append(ScheduledFile(Path(file).name, "projector", source.place.size(file)))
    needed = _new_bytes(files, folder) + source.nbytes * bool(source.converter)
    download, cache = source.bytes_to_download(), Path(constants.HF_HUB_CACHE)
    if nearest_existing(cache).stat().st_dev == nearest_existing(folder).stat().st_dev:
        needed += download
    else:
        require_room(cache, download, f"Downloading {name}", "set HF_HOME to another folder")
    return Schedule(folder, files, needed, free_bytes(folder), download, rough=True)


def require_fit(schedule: Schedule) -> None:
    remedy = "name fewer types with --type, or choose another folder"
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


def _new_bytes(files: Iterable[ScheduledFile], folder: Path) -> int:
    """A file that is there may be kept. The exact schedule tells, once there is a header."""
    return sum(file.bytes for file in files if not os.path.lexists(folder / file.name))


def _guess(wanted: Wanted, weights: int) -> int | None:
    size = wanted.size
    if size and not size.mixture:
        return size.file_bytes or int(weights * (size.bits or 0) / 8)
    kind = (size and size.mixture) or wanted.recipe.type
    mostly = _MOSTLY.get(kind) or re.sub(r"(?<=_K)_[SML]$", "", kind)
    if mostly not in TENSOR_TYPES:
        return None
    values, nbytes = BLOCKS[TENSOR_TYPES[mostly]]
    bits = 8 * nbytes / values
    return int(weights * (bits + _BITS_FOR_THE_REST * (bits < 8)) / 8)

"""What a run needs of memory, and how it fits on a machine. Nothing here starts a process."""

import collections
import dataclasses
import re
import statistics
import sys
from collections.abc import Container
from typing import TYPE_CHECKING

from imatrix.engine import logit_steps
from imatrix.engine.placed import Placement
from imatrix.errors import OptionError
from imatrix.matrix import Place
from imatrix.options.run import RunOptions
from imatrix.pipeline.accumulators import Squares
from imatrix.pipeline.messages import Purpose, Survey
from imatrix.units import format_size
from imatrix.workers import resources
from imatrix.workers.machine import Machine
from imatrix.workers.resources import Needs, Share

if TYPE_CHECKING:  # Workers import this module, and need none of the readers of text.
    from imatrix.pipeline.model import ModelSpec

PROCESS = 75 << 20  # Python, NumPy and the engine's code.
_PER_TOKEN = 300  # Of the vocabulary.

# For a stage that replays. A window costs walks over the whole graph, so none is cut too small.
SMALL_WINDOW = 128 << 20
FEWEST_WINDOWS = 8

# Totals come back from a device once a task. This is seldom enough to cost nothing, and often
# enough that float32 does not drift.
DEVICE_TASK_CHUNKS = 16


def costs(model: "ModelSpec", summed: Container[str], workers: int = 1) -> dict[str, int]:
    """The memory that each weight takes on a machine while its window runs.

    Sums are held three times: in the worker, on their way, and in the window's total.
    """
    return {
        name: tensor.nbytes + (3 * workers * Squares.nbytes(tensor) if name in summed else 0)
        for name, tensor in model.tensors.items()
    }


def needs(model: "ModelSpec", survey: Survey, stage: int = 0, carried: int | None = None) -> Needs:
    """With the bytes of the `stage` itself, and `carried` for a chunk between windows."""
    purpose = model.setup.purpose
    summed = set() if purpose is Purpose.SCORE else model.matrices
    vocabulary = survey.vocabulary["size"]
    logits = 4 * model.size * vocabulary if survey.has_logits else 0
    if purpose is Purpose.SCORE:
        logits = min(logits, 4 * logit_steps.most_rows(vocabulary) * vocabulary)
    caller = PROCESS + stage
    worker = PROCESS + _PER_TOKEN * vocabulary + survey.buffers + logits
    each = costs(model, summed).values()
    if carried is None:
        widths = (model.tensors[name].shape[0] for name in model.matrices or model.tensors)
        carried = 4 * model.size * statistics.median_low(widths)
    # A task's carry is held on its way in and out, at both ends, and once more to be sent.
    carried *= 5
    if survey.placement.offloading:
        worker += DEVICE_TASK_CHUNKS * carried
    sums = [0, *(Squares.nbytes(model.tensors[name]) for name in summed)]
    if purpose is not Purpose.REPLAY:
        return Needs(model.nbytes, sum(sums), caller, worker, max(each), 3 * max(sums))
    # Half as much again as the dearest weight is a whole feed-forward block in most dense models.
    window = max(max(each) * 3 // 2, min(SMALL_WINDOW, sum(each) // FEWEST_WINDOWS))
    worker += 2 * carried + logits
    return Needs(model.nbytes, sum(sums), caller, worker, window, 3 * max(sums), fixed_windows=True)


def kept_on_host(model: "ModelSpec") -> set[str]:
    """The weights that --cpu-moe and the like keep off a GPU, in its windows too."""
    rules = model.options.engine.tensor_rules()

    def buffer(name: str) -> str | None:
        return next((buffer for pattern, buffer in rules if re.search(pattern, name)), None)

    return {name for name in model.tensors if buffer(name) == "CPU"}


def settle(model: "ModelSpec", placed: Placement, needs: Needs, memory: int) -> Placement:
    """Whether a model stays where it was placed, or goes through a GPU or the CPU in windows."""
    resident = dataclasses.replace(needs, weights=placed.host_bytes).resident(1)
    forced = needs.fixed_windows or (placed.offloading and resident > memory)
    windows = placed.windows
    if not placed.options.is_mapped or not (forced or (windows and windows.preferred)):
        return placed
    # The weights outside a window all point into one buffer, as large as the largest of them.
    least = min(needs.window, _largest_layer_on_device(model))
    if windows and windows.room >= 2 * least:
        room = max(windows.room - least, needs.window)
        return Placement(windows.options, True, (windows.note,), window_room=room)
    if not (forced and placed.offloading):
        return placed
    note = "Running on the CPU: too little is free on the GPU for a window; see --fit-target."
    return Placement(placed.options.on_cpu(), notes=(note,) if windows else ())


def _largest_layer_on_device(model: "ModelSpec") -> int:
    """With no weight kept on the host, a window may hold any number of layers."""
    if not (on_host := kept_on_host(model)):
        return sys.maxsize
    layers = collections.Counter[int | None]()
    for name, cost in costs(model, model.matrices).items():
        if name not in on_host:
            layers[Place.of(name).layer] += cost
    return max(layers.values(), default=0)


def share(
    machine: Machine, needs: Needs, placed: Placement, options: RunOptions, most: int
) -> Share:
    """For a machine on which `most` workers have been started."""
    if placed.window_room is not None:
        # Each further worker would hold a window of its own on the device.
        found = resources.share(machine, dataclasses.replace(needs, weights=1 << 62), 1, True)
        return dataclasses.replace(found, room=min(found.room or 0, placed.window_room))
    if not placed.offloading and placed.options.is_mapped:
        return resources.share(machine, needs, most, bool(options.workers))
    if placed.offloading:
        needs = dataclasses.replace(needs, weights=placed.host_bytes)
    if options.max_memory and needs.resident(1) > machine.memory:
        raise OptionError(
            f"--max-memory {format_size(machine.memory)} needs layer streaming, which cannot be "
            f"combined with --load-mode {placed.options.load_mode}; leave that out, or allow "
            f"{format_size(needs.resident(1))}."
        )
    # Each worker would hold its own copy of the weights.
    return Share.sharing(machine.cores, options.workers or 1)

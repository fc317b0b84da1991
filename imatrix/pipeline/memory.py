"""What a run needs of memory, and how it fits on a machine. Nothing here starts a process."""

import dataclasses
import statistics
from collections.abc import Container

from imatrix.engine.placed import Placement
from imatrix.errors import OptionError
from imatrix.options.run import RunOptions
from imatrix.pipeline.accumulators import Accumulator
from imatrix.pipeline.messages import Survey
from imatrix.pipeline.model import ModelSpec
from imatrix.units import format_size
from imatrix.workers import resources
from imatrix.workers.machine import Machine
from imatrix.workers.resources import Needs, Plan

PROCESS = 75 << 20  # Python, NumPy and the engine's code.
_PER_TOKEN = 300  # Of the vocabulary.

# For a consumer that replays. A window costs walks over the whole graph, so none is cut too small.
SMALL_WINDOW = 128 << 20
FEWEST_WINDOWS = 8

# Totals come back from a device once a task. This is seldom enough to cost nothing, and often
# enough that float32 does not drift.
DEVICE_TASK_CHUNKS = 16


def costs(
    model: ModelSpec, accumulator: type[Accumulator], summed: Container[str], workers: int = 1
) -> dict[str, int]:
    """The memory that each weight takes on a machine while its window runs.

    Sums are held three times: in the worker, on their way, and in the window's total.
    """
    return {
        name: tensor.nbytes + (name in summed) * 3 * workers * accumulator.nbytes(tensor)
        for name, tensor in model.tensors.items()
    }


def needs(
    model: ModelSpec,
    survey: Survey,
    accumulator: type[Accumulator],
    consumer: int | None = None,
    carried: int | None = None,
) -> Needs:
    """With the bytes of a `consumer` that replays, and `carried` for a chunk between windows."""
    vocabulary, matrices = survey.vocabulary["size"], [model.tensors[n] for n in model.matrices]
    logits = 4 * model.size * vocabulary if survey.has_logits else 0
    caller = PROCESS + (consumer or 0)
    worker = PROCESS + _PER_TOKEN * vocabulary + survey.buffers + logits
    each = costs(model, accumulator, model.matrices).values()
    if carried is None:
        carried = (
            4
            * model.size
            * statistics.median_low(t.shape[0] for t in matrices or model.tensors.values())
        )
    # A task's carry is held on its way in and out, at both ends, and once more to be sent.
    carried *= 5
    worker += DEVICE_TASK_CHUNKS * carried * survey.placement.offloading
    sums = [0, *map(accumulator.nbytes, matrices)]
    if consumer is None:
        return Needs(model.nbytes, sum(sums), caller, worker, max(each), 3 * max(sums))
    # Half as much again as the dearest weight is a whole feed-forward block in most dense models.
    window = max(max(each) * 3 // 2, min(SMALL_WINDOW, sum(each) // FEWEST_WINDOWS))
    worker += 2 * carried + logits
    return Needs(model.nbytes, sum(sums), caller, worker, window, 3 * max(sums), fixed_windows=True)


def settle(placed: Placement, needs: Needs, memory: int) -> Placement:
    """Whether a model stays where it was placed, or goes through a GPU or the CPU in windows."""
    resident = dataclasses.replace(needs, weights=placed.host_bytes).resident(1)
    forced = needs.fixed_windows or (placed.offloading and resident > memory)
    windows = placed.windows
    if not _is_mapped(placed) or not (forced or (windows and windows.preferred)):
        return placed
    # The weights outside a window all point into one buffer, as large as the largest of them.
    if windows and windows.room >= 2 * needs.window:
        room = windows.room - needs.window
        return Placement(windows.options, True, (windows.note,), window_room=room)
    if not (forced and placed.offloading):
        return placed
    note = "Running on the CPU: too little is free on the GPU for a window; see --fit-target."
    return Placement(placed.options.on_cpu(), notes=(note,) if windows else ())


def plan(machine: Machine, needs: Needs, placed: Placement, options: RunOptions, most: int) -> Plan:
    """For a machine on which `most` workers have been started."""
    if placed.window_room is not None:
        # Each further worker would hold a window of its own on the device.
        found = resources.plan(machine, dataclasses.replace(needs, weights=1 << 62), 1, True)
        return dataclasses.replace(found, room=min(found.room or 0, placed.window_room))
    if not placed.offloading and _is_mapped(placed):
        return resources.plan(machine, needs, most, bool(options.workers))
    if placed.offloading:
        needs = dataclasses.replace(needs, weights=placed.host_bytes)
    if options.max_memory and needs.resident(1) > machine.memory:
        raise OptionError(
            f"--max-memory {format_size(machine.memory)} needs layer streaming, which cannot be "
            f"combined with --load-mode {placed.options.load_mode}; leave that out, or allow "
            f"{format_size(needs.resident(1))}."
        )
    # Each worker would hold its own copy of the weights.
    return Plan.sharing(machine.cores, options.workers or 1)


def _is_mapped(placed: Placement) -> bool:
    return placed.options.load_mode in ("auto", "mmap")

"""What a run needs of memory, and how it fits on a machine. Nothing here starts a process."""

import collections
import dataclasses
import math
import re
import statistics
import sys
from collections.abc import Container
from typing import TYPE_CHECKING

from imatrix.engine import logit_steps
from imatrix.engine.placed import Placement, Windows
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

PASS_CHUNKS = 256  # Enough that reading the model is a small part of a pass, yet passes end.

# Estimates of time, as the bytes that would cross the bus meanwhile.
_CARD_OVER_BUS = 64  # A device reads its own memory so much faster.
_BUS_OVER_CARRY = 32  # The bus is so much faster than a carry's way to the disk and back.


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
        carried = _typical_carry(model)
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


def _typical_carry(model: "ModelSpec") -> int:
    widths = (model.tensors[name].shape[0] for name in model.matrices or model.tensors)
    return 4 * model.size * statistics.median_low(widths)


def kept_on_host(model: "ModelSpec") -> set[str]:
    """The weights that --cpu-moe and the like keep off a GPU, in its windows too."""
    rules = model.options.engine.tensor_rules()

    def buffer(name: str) -> str | None:
        return next((buffer for pattern, buffer in rules if re.search(pattern, name)), None)

    return {name for name in model.tensors if buffer(name) == "CPU"}


def settle(
    model: "ModelSpec", placed: Placement, needs: Needs, memory: int, most: int = 1
) -> Placement:
    """Whether a model stays where it was placed, or goes through GPUs or the CPU in windows.

    Of the ways that fit, with at `most` so many workers, it takes the quickest. More memory only
    adds ways and widens windows, so it never makes a run slower.
    """
    if not placed.options.is_mapped:
        return placed
    too_large = placed.offloading and _beside_devices(needs, placed).resident(1) > memory
    forced = needs.fixed_windows or too_large
    windows = placed.windows
    if windows and (ways := _ways_in_windows(model, windows, needs, memory, most)):
        # Of equal ones, that with the most cards.
        best = min(reversed(ways), key=lambda way: _cost(model, way))
        if forced or windows.preferred:
            return best
        fits = _for_windows(needs, windows).streamed(1) <= memory
        may = fits and windows.allowed and placed.host_bytes > 0
        return best if may and _cost(model, best) < _cost(model, placed) else placed
    if not (forced and placed.offloading):
        return placed
    note = "Running on the CPU: too little is free on the GPU for a window; see --fit-target."
    return Placement(placed.options.on_cpu(), notes=(note,) if windows else ())


def _ways_in_windows(
    model: "ModelSpec", windows: Windows, needs: Needs, memory: int, most: int
) -> list[Placement]:
    """On the roomiest card, on the two roomiest, and so on. The first may not fit the host."""
    # The weights outside a window all point into one buffer, as large as the largest of them.
    least = min(needs.window, _largest_layer_on_device(model))
    on_host = _for_windows(needs, windows)
    ways: list[Placement] = []
    for count, last in enumerate(windows.cards[:most], 1):
        if last.room < 2 * least or (ways and on_host.streamed(count) > memory):
            break
        spare = (memory - needs.beside_window(count)) // _copies(windows)
        room = 0 if needs.fixed_windows else min(last.room - least, spare)
        cards = windows.cards[:count]
        options = dataclasses.replace(windows.options, device=tuple(card.name for card in cards))
        note = f"The model goes to {' and '.join(card.label for card in cards)} a window at a time."
        ways.append(Placement(options, True, (note,), 0, windows, max(room, needs.window)))
    return ways


def _cost(model: "ModelSpec", placed: Placement) -> float:
    """The time of a run on devices, but for the arithmetic that every way has to do."""
    chunks = model.setup.chunks or PASS_CHUNKS
    reading = model.nbytes / _CARD_OVER_BUS  # For each batch.
    if placed.window_room is None:
        batches = math.ceil(chunks / max(1, (placed.options.ubatch_size or 0) // model.size))
        # Weights in the host's memory cross again for each batch.
        return model.nbytes + (batches - 1) * placed.host_bytes + batches * reading
    cuts = math.ceil(model.nbytes / placed.window_room) - 1
    each = reading + cuts * _BUS_OVER_CARRY * _typical_carry(model)
    passes = math.ceil(chunks / PASS_CHUNKS)
    return passes * model.nbytes + chunks * each / len(placed.options.device)


def _beside_devices(needs: Needs, placed: Placement) -> Needs:
    return dataclasses.replace(needs, weights=placed.host_bytes + placed.unified_bytes)


def _for_windows(needs: Needs, windows: Windows) -> Needs:
    return dataclasses.replace(needs, window=_copies(windows) * needs.window, fixed_windows=True)


def _copies(windows: Windows) -> int:
    """Of a window in the host's memory: as it is read, and as a GPU without memory holds it."""
    return 2 if windows.unified else 1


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
    """For a machine that may have at `most` so many workers."""
    if placed.windows and placed.window_room is not None:
        cards = len(placed.options.device)
        found = resources.share(machine, _for_windows(needs, placed.windows), cards, True)
        return dataclasses.replace(found, room=placed.window_room)
    if not placed.offloading and placed.options.is_mapped:
        return resources.share(machine, needs, most, bool(options.workers))
    if placed.offloading:
        needs = _beside_devices(needs, placed)
    if options.max_memory and needs.resident(1) > machine.memory:
        raise OptionError(
            f"--max-memory {format_size(machine.memory)} needs layer streaming, which cannot be "
            f"combined with --load-mode {placed.options.load_mode}; leave that out, or allow "
            f"{format_size(needs.resident(1))}."
        )
    # Each worker would hold its own copy of the weights.
    return Share.sharing(machine.cores, options.workers or 1)

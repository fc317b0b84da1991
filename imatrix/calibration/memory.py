"""What a run needs of memory, and how it fits on a machine. Nothing here starts a process."""

import statistics
from collections.abc import Container

from imatrix.calibration.accumulators import Accumulator
from imatrix.calibration.model import ModelSpec
from imatrix.calibration.tasks import Survey
from imatrix.errors import OptionError
from imatrix.options.run import RunOptions
from imatrix.options.values import format_size
from imatrix.workers import resources
from imatrix.workers.machine import Machine
from imatrix.workers.resources import Needs, Plan

PROCESS = 75 << 20  # Python, NumPy and the engine's code.
_PER_TOKEN = 300  # Of the vocabulary.

# Where order matters. Each window costs a walk over the whole graph, so none is cut too small.
SMALL_WINDOW = 128 << 20
FEWEST_WINDOWS = 8
TASK_CHUNKS = 8  # Enough that sending the sums back is a small part of a task.


def costs(
    model: ModelSpec, accumulator: type[Accumulator], summed: Container[str], workers: int = 1
) -> dict[str, int]:
    """The memory that each weight takes on a machine while its window runs.

    Sums are held three times: in the worker, on their way, and in the window's total.
    """
    copies = 3 if accumulator.order_matters else 3 * workers
    return {
        name: tensor.nbytes + (name in summed) * copies * accumulator.nbytes(tensor)
        for name, tensor in model.tensors.items()
    }


def needs(
    model: ModelSpec,
    survey: Survey,
    accumulator: type[Accumulator],
    consumer: int = 0,
    carried: int | None = None,
) -> Needs:
    """With `consumer` bytes for what takes the sums, and `carried` for a chunk between windows."""
    vocabulary, matrices = survey.vocabulary["size"], [model.tensors[n] for n in model.matrices]
    logits = 4 * model.size * vocabulary if survey.has_logits else 0
    caller, worker = PROCESS + consumer, PROCESS + _PER_TOKEN * vocabulary + survey.buffers + logits
    each = costs(model, accumulator, model.matrices).values()
    if not accumulator.order_matters:
        sums = [0, *map(accumulator.nbytes, matrices)]
        return Needs(model.nbytes, sum(sums), caller, worker, max(each), 3 * max(sums))
    # Half as much again as the dearest weight is a whole layer in most models.
    window = max(max(each) * 3 // 2, min(SMALL_WINDOW, sum(each) // FEWEST_WINDOWS))
    if carried is None:
        carried = 4 * model.size * statistics.median_low(tensor.shape[0] for tensor in matrices)
    # A task's carry is held on its way in and out, at both ends, and once more to be sent.
    worker += 5 * TASK_CHUNKS * carried
    return Needs(model.nbytes, 0, caller, worker, window, 2 * window // 3, fixed_windows=True)


def plan(machine: Machine, needs: Needs, survey: Survey, options: RunOptions, most: int) -> Plan:
    """For a machine on which `most` workers have been started."""
    mode = survey.engine.load_mode
    if not survey.offloading and mode in ("auto", "mmap"):
        return resources.plan(machine, needs, most, bool(options.workers))
    if options.max_memory and needs.resident(1) > machine.memory:
        obstacle = f"--load-mode {mode}; leave that out"
        obstacle = "a GPU; add --device none" if survey.offloading else obstacle
        raise OptionError(
            f"--max-memory {format_size(machine.memory)} needs layer streaming, which cannot be "
            f"combined with {obstacle}, or allow {format_size(needs.resident(1))}."
        )
    # Each worker would hold its own copy of the weights.
    return Plan.sharing(machine.cores, options.workers or 1)

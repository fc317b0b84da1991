"""How many workers a machine has cores and memory for, and whether the model must be streamed.

These are pure functions of a machine's size and a run's needs.
"""

import dataclasses
import math

from imatrix.errors import OptionError
from imatrix.units import format_size
from imatrix.workers.machine import Machine

# Past this, more workers cost memory and leave cores idle at the end; they get threads instead.
MOST_WORKERS = 16

# Estimates, for choosing between fewer workers and streaming.
_WAITING = 0.02  # The share of its time that a worker loses for each further thread.
_STREAMING = 1.25  # The time of a streamed run, which may have to read the disk in every pass.
_CUT = 10 << 20  # Ending a window takes a chunk as long as multiplying by so many bytes.


@dataclasses.dataclass(frozen=True)
class Needs:
    """A run's memory, in bytes."""

    weights: int  # Mapped once for all workers.
    total: int  # The whole model's sums, if the caller keeps them.
    caller: int  # Without sums, like the next.
    worker: int
    window: int  # The smallest window's weights and sums, with one worker.
    window_per_worker: int  # What each further worker adds to that.
    fixed_windows: bool = False  # Whether windows have that size, whatever the memory.

    def resident(self, workers: int) -> int:
        # The caller holds the total, a copy while it saves, and up to two tasks for each worker.
        each = self.worker + 3 * self.total
        return self.weights + self.caller + 2 * self.total + workers * each

    def beside_window(self, workers: int) -> int:
        # The total, the pass under way, and the copy that is saved.
        return self.caller + 3 * self.total + workers * self.worker

    def streamed(self, workers: int) -> int:
        return self.beside_window(workers) + self.window + (workers - 1) * self.window_per_worker


@dataclasses.dataclass(frozen=True)
class Share:
    workers: int
    threads: int  # For each worker.
    room: int | None = None  # For a window, if the model is streamed.

    @classmethod
    def sharing(cls, cores: int, workers: int, room: int | None = None) -> "Share":
        return cls(workers, max(1, cores // workers), room)


def wanted_workers(cores: int, tasks: int | None) -> int:
    most = min(MOST_WORKERS, cores, tasks or cores)
    # The most that keep nearly all cores busy with an equal number of threads each.
    return next(n for n in range(most, 0, -1) if cores // n * n >= 0.9 * cores)


def share(machine: Machine, needs: Needs, workers: int, insist: bool) -> Share:
    """Up to `workers` workers within the machine's memory, or exactly as many if one insists.

    Of the ways that fit, it takes the quickest, so more memory never makes a run slower.
    """
    cores = machine.cores
    memory = machine.memory
    counts = [workers] if insist else [wanted_workers(cores, n) for n in range(workers, 0, -1)]
    ways = []
    for count in counts:
        if not needs.fixed_windows and needs.resident(count) <= memory:
            ways.append(Share.sharing(cores, count))
        elif needs.streamed(count) <= memory:
            room = needs.window if needs.fixed_windows else memory - needs.beside_window(count)
            ways.append(Share.sharing(cores, count, room))
    if ways:
        return min(ways, key=lambda way: _cost(way, cores, needs.weights))
    least = needs.streamed(counts[-1])
    least = least if needs.fixed_windows else min(least, needs.resident(counts[-1]))
    crowd = f" with {workers} workers" if insist and workers > 1 else ""
    raise OptionError(
        f"This model cannot run in {format_size(memory)} of memory{crowd}, even layer by layer; "
        f"the smallest --max-memory that works is {format_size(least)}."
    )


def _cost(way: Share, cores: int, weights: int) -> float:
    """A run's time, as a multiple of that with the whole model in memory and a worker a core."""
    waiting = 1 + _WAITING * (cores / way.workers - 1)
    if way.room is None:
        return waiting
    cuts = math.ceil(weights / way.room) - 1
    return waiting * (_STREAMING + cuts * _CUT / weights)

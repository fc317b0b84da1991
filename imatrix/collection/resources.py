"""How many workers a machine has cores and memory for, and whether the model must be streamed."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from imatrix.collection.options import format_size
from imatrix.errors import OptionError

# Past this, more workers cost memory and leave cores idle at the end; they get threads instead.
MOST_WORKERS = 16


@dataclasses.dataclass(frozen=True)
class Machine:
    cores: int
    memory: int

    @classmethod
    def here(cls) -> "Machine":
        """What this process may use, in a container too."""
        pinned = hasattr(os, "sched_getaffinity")
        cores: float = len(os.sched_getaffinity(0)) if pinned else os.cpu_count() or 1
        memory = psutil.virtual_memory().available
        for quota, period in _limits("cpu.max"):
            cores = min(cores, quota / period)
        old_style = _limits("cpu.cfs_quota_us"), _limits("cpu.cfs_period_us")
        for (quota,), (period,) in zip(*old_style, strict=False):
            cores = min(cores, quota / period) if quota > 0 else cores
        for (limit,) in (*_limits("memory.max"), *_limits("memory.limit_in_bytes")):
            memory = min(memory, limit)
        return cls(max(1, math.ceil(cores)), memory)


def _limits(name: str, root: Path = Path("/")) -> Iterator[list[int]]:
    """A Linux control group's limit, and those of the groups above it."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            for folder in (Path(group), *Path(group).parents):
                path = root / "sys/fs/cgroup" / controller / str(folder).lstrip("/") / name
                with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                    yield [int(word) for word in path.read_text().split()]


@dataclasses.dataclass(frozen=True)
class Needs:
    """Bytes."""

    weights: float  # Mapped once for all workers.
    sums: int
    parent: int  # Without sums, like the next.
    worker: int
    smallest_window: int

    def resident(self, workers: int) -> float:
        # The parent holds the total, a copy while it saves, and up to two tasks for each worker.
        return self.weights + self.parent + 2 * self.sums + workers * (self.worker + 3 * self.sums)

    def beside_window(self, workers: int) -> int:
        # The total, the pass under way, and the copy that is saved.
        return self.parent + 3 * self.sums + workers * self.worker


@dataclasses.dataclass(frozen=True)
class Division:
    threads: tuple[int, ...]  # For each worker.
    room: int | None = None  # For a window of weights, if the model is streamed.


def wanted_workers(cores: int, chunks: int | None) -> int:
    most = min(MOST_WORKERS, cores, chunks or cores)
    # The most that keep nearly all cores busy with an equal number of threads each.
    return next(n for n in range(most, 0, -1) if cores // n * n >= 0.9 * cores)


def divide(cores: int, memory: int, needs: Needs, workers: int, insist: bool) -> Division:
    """Up to `workers` workers within `memory`, or exactly as many if the user insists."""
    counts = [workers] if insist else [wanted_workers(cores, n) for n in range(workers, 0, -1)]
    for count in counts:
        if needs.resident(count) <= memory:
            return Division(_threads(cores, count))
    for count in counts:
        room = memory - needs.beside_window(count)
        if room >= needs.smallest_window * (1 if count == counts[-1] else 2):
            return Division(_threads(cores, count), room)
    least = min(needs.resident(counts[-1]), needs.beside_window(counts[-1]) + needs.smallest_window)
    crowd = f" with {workers} workers" if insist and workers > 1 else ""
    raise OptionError(
        f"This model cannot run in {format_size(memory)} of memory{crowd}, even layer by layer; "
        f"the smallest --max-memory that works is {format_size(least)}."
    )


def _threads(cores: int, workers: int) -> tuple[int, ...]:
    return (max(1, cores // workers),) * workers

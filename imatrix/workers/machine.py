"""The cores and memory that this process may use, in a container too."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# For both versions of control groups: the limit, the usage, and the keys of the page cache in it.
_MEMORY = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


@dataclasses.dataclass(frozen=True)
class Machine:
    cores: int
    memory: int

    @classmethod
    def here(cls, root: Path = Path("/")) -> "Machine":
        pinned = hasattr(os, "sched_getaffinity")
        cores: float = len(os.sched_getaffinity(0)) if pinned else os.cpu_count() or 1
        memory = psutil.virtual_memory().available
        for group in _control_groups(root):
            old_style = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
            share = _words(group / "cpu.max") or old_style
            if len(share) == 2 and share[0].isdecimal():  # No limit reads "max" or -1.
                cores = min(cores, int(share[0]) / int(share[1]))
            memory = min([memory, *_free_memory(group)])
        return cls(max(1, math.ceil(cores)), max(0, memory))


def threads_per_core() -> int:
    threads = psutil.cpu_count()
    cores = psutil.cpu_count(logical=False)
    return max(1, threads // cores) if threads and cores else 1


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's groups on Linux, and those of the groups above them."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            for folder in (Path(group), *Path(group).parents):
                yield root / "sys/fs/cgroup" / controller / str(folder).lstrip("/")


def _free_memory(group: Path) -> Iterator[int]:
    """What the limit leaves of memory, counting the page cache as free since it is given back."""
    words = _words(group / "memory.stat")
    statistics = dict(zip(words[::2], words[1::2], strict=False))
    for limit_file, usage_file, cache_keys in _MEMORY:
        for limit in filter(str.isdecimal, _words(group / limit_file)):
            cached = sum(int(statistics.get(key, 0)) for key in cache_keys)
            yield int(limit) - max(0, sum(map(int, _words(group / usage_file))) - cached)


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []

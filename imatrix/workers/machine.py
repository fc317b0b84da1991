"""The cores and memory that this process may use, in a container too, and signs of a GPU."""

import contextlib
import dataclasses
import math
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from imatrix import builds
from imatrix.errors import EngineError
from imatrix.options.run import RunOptions

_GPU_FILES = ("nvidia0", "nvgpu", "nvhost-gpu", "kfd", "dxg", "dri/renderD*")  # In Linux's /dev.
_GPU_BACKENDS = ("cuda", "metal", "vulkan", "hip", "sycl", "musa", "opencl")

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


def expects_gpu(options: RunOptions, root: Path = Path("/")) -> bool:
    """A guess from files alone, since asking the engine takes as long as starting a worker."""
    engine = options.engine
    if "none" in engine.device:
        return False
    if engine.device or engine.rpc:
        return True
    if platform.system() == "Linux" and not _has_any(root / "dev", _GPU_FILES):
        return False
    if os.environ.get("GGML_BACKEND_PATH"):
        return True
    try:
        libraries = builds.find(options.launch.llama_cpp).libraries
    except EngineError:  # The worker will say so.
        return False
    backends = [f"*ggml-{name}.*" for name in _GPU_BACKENDS]
    return _has_any(libraries, backends) or _has_any(libraries.parent / "bin", backends)


def _has_any(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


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

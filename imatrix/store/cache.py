"""What is worth keeping between runs on one machine: headers, the kernel, and timings."""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import platformdirs


@functools.cache
def _processor() -> str:
    # Home folders are shared between unlike machines, and code for one may crash another.
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    details = [
        platform.system(),
        platform.machine(),
        *(name for name in features if features[name]),
    ]
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        details += [
            line
            for line in iter(lambda: lines.readline().strip(), "")
            if line.startswith(("model", "flags", "Features", "CPU part"))
        ]
    return " ".join(details)


def entry(kind: str, *key: object) -> Path:
    """Where this processor's result for `key` is kept. It may not be there yet."""
    folder = os.environ.get("IMATRIX_CACHE") or platformdirs.user_cache_path("imatrix")
    digest = hashlib.sha256(repr((_processor(), key)).encode()).hexdigest()[:20]
    return Path(folder).absolute() / f"{kind}-{digest}"


@contextlib.contextmanager
def filling(path: Path) -> Iterator[Path]:
    """A file to write in place of `path`, which other processes then see whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield Path(folder) / path.name
        try:
            (Path(folder) / path.name).replace(path)
        except PermissionError:  # On Windows, when another process was quicker and has it open.
            if not path.exists():
                raise

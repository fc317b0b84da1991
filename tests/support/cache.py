"""The folder for downloads and builds that every checkout of this user shares."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def folder() -> Path:
    return Path(os.environ.get("IMATRIX_DEV_CACHE") or user_cache_path("imatrix-dev")).absolute()


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The file or folder `name` in the cache, which `make(path)` creates if it is not there.

    It appears whole or not at all, and of several processes that want it only one makes it.
    """
    path = folder() / name
    if path.exists():
        return path
    locks = folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(locks / name.replace("/", "-")):
        if not path.exists():
            print(f"Preparing {path}", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
                partial = Path(scratch, path.name)
                make(partial)
                partial.rename(path)
    return path

"""Results that take long to make, kept in the development cache's folder `steps`."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from tests.support import llama_tools
from tests.support.cache import cached


def step(name: str, make: Callable[[Path], object], *facts: object) -> Path:
    """The file that `make` writes, once for these facts and this build of the engine.

    A path counts by its content, so a source tree among the facts stands for its code.
    """
    known = [_digest(fact) if isinstance(fact, Path) else fact for fact in facts]
    key = hashlib.sha256(repr([*known, llama_tools.tools().name]).encode()).hexdigest()[:16]
    return cached(f"steps/{key}-{name}", make)


@cache
def _digest(path: Path) -> str:
    """Of a file, or of the files in a folder."""
    total = hashlib.sha256()
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    for file in files:
        if file.is_file() and "__pycache__" not in file.parts:
            with file.open("rb") as stream:
                total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()

"""SHA-256 digests of values and of files. A large file is read once, until it is touched."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from imatrix.errors import FormatError
from imatrix.progress import Progress, Reporting
from imatrix.store import cache

Span = tuple[int, int]  # Where some of a file's bytes start, and how many they are.

_BLOCK = 1 << 20
_READERS = 8
_OPENING_BYTES = 16 << 20  # Tokens are compared too, so this only has to tell texts apart early.
_WORTH_REMEMBERING = 64 << 20
_WORTH_A_BAR = 2 << 30


class Stamp(NamedTuple):
    """Changes whenever a file is written to or replaced."""

    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


def of_value(value: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def of_file(path: Path, progress: Reporting = False) -> str:
    return remembered(path, None, progress)[0]


def of_openings(paths: Iterable[Path]) -> str:
    """Of the files' sizes and their first bytes, since a run may read little of a huge text."""
    digest = hashlib.sha256()
    left = _OPENING_BYTES
    for path in filter(Path.is_file, paths):  # Reading a pipe would take its text away.
        digest.update(b"%d " % path.stat().st_size)
        if left:
            with path.open("rb") as file:
                data = file.read(left)
            digest.update(data)
            left -= len(data)
    return digest.hexdigest()[:32]


def remembered(path: Path, spans: Sequence[Span] | None, progress: Reporting = False) -> list[str]:
    """As `of_spans`, for a file that lasts. Without `spans`, the whole file is one."""
    try:
        status = path.stat()
        spans = [(0, status.st_size)] if spans is None else spans
        if status.st_size < _WORTH_REMEMBERING:
            return of_spans(path, spans)
        # A program can set a file's time back, but not the time at which its status changed.
        state = of_value([Stamp.of(path), status.st_ctime_ns, spans])
        entry = cache.entry("digests", path.resolve(), len(spans))
        with contextlib.suppress(OSError, ValueError):
            check, *known = entry.read_text("ascii").split()
            if check == of_value([state, known]):
                return known
        found = of_spans(path, spans, status.st_size >= _WORTH_A_BAR and progress)
    except OSError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}; check it.") from None
    with contextlib.suppress(OSError), cache.filling(entry) as file:
        file.write_text(" ".join([of_value([state, found]), *found]), "ascii")
    return found


def of_spans(path: Path, spans: Sequence[Span], progress: Reporting = False) -> list[str]:
    """A digest of each span, or of as much of it as the file has."""
    bar = Progress(progress, f"Reading {path.name}", sum(size for _, size in spans), "B")
    abandoned = threading.Event()
    turn = threading.Lock()

    def read(span: Span) -> str:
        start, left = span
        digest = hashlib.sha256()
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while not abandoned.is_set() and (block := file.read(min(left, _BLOCK))):
                digest.update(block)
                left -= len(block)
                with turn:
                    bar.advance(len(block))
        return digest.hexdigest()

    with bar, ThreadPoolExecutor(_READERS) as pool:
        try:
            return list(pool.map(read, spans))
        finally:
            abandoned.set()  # After Ctrl-C, nobody waits for the rest of a large file.

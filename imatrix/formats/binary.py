"""Reading binary files that may be cut off, damaged or something else altogether."""

import mmap
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from imatrix.errors import ImatrixError

_IMPOSTORS = [
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the file itself with `git lfs pull`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|h1|\?xml)",
     "an HTML or XML page, probably from a failed download; download the raw file again"),
    (rb"PK\x03\x04|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY",
     "a compressed archive; unpack it first"),
    (rb'(?s).{4}\0{4}\{"', "a safetensors model; convert it to GGUF first"),
    (rb"\0{16}", "all zeros at its start, like an unfinished download; fetch or make it again"),
    (rb"[^\0-\x08\x0e-\x1a]+\Z|\xff\xfe[^\0]\0[^\0]\0[^\0]\0", "a text file; check the path"),
]  # fmt: skip


class Malformed(Exception):
    """What is wrong with a file, worded to follow its name."""


def damaged(cause: str) -> Malformed:
    return Malformed(f"is damaged: {cause}; fetch or make it again")


def cut_off(what: str) -> Malformed:
    return Malformed(f"is cut off or damaged: it ends within {what}; fetch or make it again")


class Room:
    """Memory for a file's values. Reading the next file into it overwrites the last one's.

    Fresh memory costs more in page faults than reading and adding together.
    """

    def __init__(self) -> None:
        self._values = np.empty(0)

    def of(self, size: int) -> NDArray[np.float64]:
        if len(self._values) < size:
            self._values = np.empty(size)
        return self._values


class Reader:
    """An open file, read from `position` on. No length is believed before it is checked."""

    def __init__(self, file: BinaryIO, data: mmap.mmap, room: Room) -> None:
        self._room = room
        self._file = file
        self.data = data
        self.size = len(data)
        self.position = 0

    @property
    def remaining(self) -> int:
        return self.size - self.position

    def skip(self, length: int, what: str) -> int:
        """Pass over `length` bytes, and return where they start."""
        if length > self.remaining:
            raise cut_off(what)
        self.position += length
        return self.position - length

    def take(self, length: int, what: str) -> bytes:
        return self.data[self.skip(length, what) : self.position]

    def number(self, code: str, what: str) -> Any:
        """One little-endian value, by its `struct` code."""
        layout = "<" + code
        return struct.unpack_from(layout, self.data, self.skip(struct.calcsize(layout), what))[0]

    def name(self, length: int, limit: int, what: str) -> str:
        if not 0 <= length <= limit:
            raise damaged(f"{what} is {length} bytes long, where the limit is {limit}")
        try:
            return self.take(length, what).decode()
        except UnicodeDecodeError:
            raise damaged(f"{what} is not UTF-8") from None

    def floats(self, offset: int, count: int) -> NDArray[np.float64]:
        """`count` float32 values that are known to lie inside the file, widened."""
        # Read, not mapped: mapped pages count as our memory, and fault if the file shrinks.
        values = np.empty(count, "<f4")
        self._file.seek(offset)
        if self._file.readinto(values.data) != values.nbytes:  # type: ignore[attr-defined]
            raise cut_off("its values")
        wide = self._room.of(self.size // 4)[offset // 4 :][:count]
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN raises the flag.
            wide[:] = values
        return wide

    def impostor(self) -> str | None:
        """What the file is, if it is one of the things that get mistaken for a model or imatrix."""
        start = self.data[:512]
        return next((what for pattern, what in _IMPOSTORS if re.match(pattern, start)), None)


@contextmanager
def opened(path: Path, error: type[ImatrixError], room: Room | None = None) -> Iterator[Reader]:
    """Open `path`; whatever is wrong with it, then or inside the block, is raised as `error`."""
    try:
        if "\0" in str(path):
            raise FileNotFoundError
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise Malformed(f"is {kind}; name a file")
        if status.st_size == 0:
            raise Malformed("is empty; fetch or make it again")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Reader(file, data, room or Room())
    except Malformed as problem:
        raise error(f"{path} {problem}.") from None
    except FileNotFoundError:
        raise error(f"{path} does not exist; check the path.") from None
    except OSError as problem:
        raise error(f"{path} cannot be read: {problem.strerror or problem}.") from problem

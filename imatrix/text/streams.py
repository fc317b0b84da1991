"""A file or a pipe -> bytes -> text."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol

import webencodings

from imatrix import interrupts
from imatrix.errors import OptionError, TextError
from imatrix.store.outputs import scratch_folder
from imatrix.text.notes import Notes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 16384
_LONG_WINDOWS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # zstd --long.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(zstd.open, options=_LONG_WINDOWS),
}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")
# How Python's codecs say that the bytes ended inside a character.
_CUT_OFF = ("unexpected end of data", "truncated data", "incomplete multibyte sequence")


class NoTextError(TextError):
    """A file is not meant as text at all, so a folder can do without it."""


class Store(Protocol):
    """Bytes that can be read in any order, and again."""

    size: int | None  # None while it is not known.

    def read(self, offset: int, length: int) -> bytes: ...

    def measure(self) -> int: ...


class Disk:
    """A regular file. It is opened for each read, so any number of files can take turns."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with reading(str(path)), path.open("rb", buffering=0) as file:  # Else it would fail late.
            self.size: int | None = os.fstat(file.fileno()).st_size

    def read(self, offset: int, length: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def measure(self) -> int:
        return self.size or 0


class Pipe:
    """A stream that can be read only once. What it has given is kept, to be read again."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._kept = tempfile.SpooledTemporaryFile(8 << 20, dir=str(scratch_folder()))  # noqa: SIM115
        weakref.finalize(self, self._kept.close)
        self.size: int | None = None

    def read(self, offset: int, length: int) -> bytes:
        while self.size is None and self._kept.seek(0, io.SEEK_END) < offset + length:
            self._fetch()
        self._kept.seek(offset)
        return self._kept.read(length)

    def measure(self) -> int:
        while self.size is None:
            self._fetch()
        return self.size

    def _fetch(self) -> None:
        self._kept.seek(0, io.SEEK_END)
        with interrupts.deferred(False):  # The writer may stay silent for good.
            data = self._stream.read(BLOCK)
        if not self._kept.write(data):
            self.size = self._kept.tell()


class Cursor(io.RawIOBase):
    """One pass over a `Store`, as a file object."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._offset if whence == io.SEEK_CUR else self._store.measure()
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def head(self) -> bytes:
        return self._store.read(0, 64)

    def share_read(self) -> float | None:
        return self._offset / self._store.size if self._store.size else None


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn what the system and the decompressors raise into a message."""
    try:
        yield
    except FileNotFoundError:
        raise TextError(f"{label} does not exist; check the path.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if cause := getattr(error, "strerror", None):
            raise TextError(
                f"{label} cannot be read: {cause}; mend that, or leave it out."
            ) from error
        raise TextError(f"{label} is damaged or cut off ({error}); fetch it again.") from error


def find_encoding(label: str | None) -> Any:
    """An encoding by its name on the web or in Python."""
    label = label or "utf-8"
    if known := webencodings.lookup(label):
        return known
    try:
        "a".encode(label)  # Unlike a look-up, this refuses codecs such as base64.
    except (LookupError, ValueError):
        raise OptionError(
            f"--encoding {label} is unknown; use a name such as utf-8, windows-1252 or shift_jis."
        ) from None
    return webencodings.Encoding(label, codecs.lookup(label))


def decode(cursor: Cursor, label: str, encoding: str | None, notes: Notes) -> Iterator[str]:
    """The text, unpacked, in pieces, with LF line ends. A byte order mark overrides `encoding`."""
    binary = NoTextError(
        f"{label} is binary, not text; unpack or export it first, "
        "or give --encoding utf-16le if it is UTF-16 without a byte order mark."
    )
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    with reading(label):
        head = cursor.head()
        unpack = next((f for magic, f in _UNPACKERS.items() if re.match(magic, head)), None)
        blocks = iter(partial((unpack(cursor) if unpack else cursor).read, BLOCK), b"")
        started = False
        try:
            for piece in webencodings.iter_decode(blocks, find_encoding(encoding), "strict")[0]:
                # Exports leave a stray NUL in text; binary files are full of them.
                if not started and piece.count("\0") > 2 + len(piece) // 100:
                    raise binary
                started = True
                piece = newlines.decode(piece)
                line += piece.count("\n")
                yield piece
        except UnicodeDecodeError as error:
            if not started and "16" not in error.encoding and _CONTROL_BYTE.search(error.object):
                raise binary from None
            line += error.object.count(b"\n", 0, error.start)
            fault = f"{label}, line {line}: byte 0x{error.object[error.start]:02x}"
            if error.reason not in _CUT_OFF:
                raise _invalid(fault, error, encoding, started) from None
            if not started:
                raise TextError(f"{fault} is half a character; fetch the file again.") from None
            notes.warn("Leaving out half a character.", f"{label} is cut off inside its last one.")
        yield newlines.decode("", final=True)


def _invalid(
    fault: str, error: UnicodeDecodeError, encoding: str | None, started: bool
) -> TextError:
    remedy = (
        "name the file's encoding with --encoding (windows-1252, for example), or save it as UTF-8"
    )
    if (
        not started
        and error.encoding == "utf-8"
        and (rest := re.match(rb"[\x80-\xbf]+", error.object))
    ):
        remedy = f"if it was cut inside a character, start at byte {rest.end() + 1}; else {remedy}"
    return TextError(f"{fault} is not valid {encoding or error.encoding}; {remedy}.")

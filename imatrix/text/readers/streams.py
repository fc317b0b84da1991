"""The bytes of a file or a pipe, and the text in them."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import math
import os
import re
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import IO, Any, Protocol

import webencodings

from imatrix import interrupts
from imatrix.errors import OptionError, TextError
from imatrix.store.outputs import scratch_folder
from imatrix.text.faults import NoTextError, Notices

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
_PACKED = (".gz", ".gzip", ".xz", ".bz2", ".zst", ".zstd")


class ByteSource(Protocol):
    """Bytes that can be read in any order, and again."""

    @property
    def size(self) -> int | None: ...  # None while it is not known.

    def read(self, offset: int, length: int) -> bytes: ...


class Disk:
    """A regular file. It is opened for each read, so any number of files can take turns."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        # Opening it now shows at once whether it can be read.
        with os_errors_explained(str(path)), path.open("rb", buffering=0) as file:
            self.size = os.fstat(file.fileno()).st_size

    def read(self, offset: int, length: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(length)


class Pipe:
    """A stream that can be read only once. What it has given is kept, to be read again."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._kept = tempfile.SpooledTemporaryFile(8 << 20, dir=str(scratch_folder()))  # noqa: SIM115
        weakref.finalize(self, self._kept.close)
        self.size: int | None = None

    def read(self, offset: int, length: int) -> bytes:
        self.fetch(offset + length)
        self._kept.seek(offset)
        return self._kept.read(length)

    def fetch(self, end: float) -> None:
        while self.size is None and self._kept.seek(0, io.SEEK_END) < end:
            with interrupts.deferred(False):  # The writer may stay silent for good.
                data = self._stream.read(BLOCK)
            if not self._kept.write(data):
                self.size = self._kept.tell()


class Cursor(io.RawIOBase):
    """One pass over a `ByteSource`, as a file object."""

    def __init__(self, store: ByteSource, label: str) -> None:
        self._store = store
        self._offset = 0
        with os_errors_explained(label):
            self.head = store.read(0, 64)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._offset
        elif whence == io.SEEK_END:
            if isinstance(self._store, Pipe):
                self._store.fetch(math.inf)
            offset += self._store.size or 0
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def share_read(self) -> float | None:
        return self._offset / self._store.size if self._store.size else None


@dataclass
class OpenFile:
    """One pass over a file, as a format's reader gets it: bytes by `cursor`, or else `text`."""

    cursor: Cursor
    text: Iterator[str]
    label: str
    #: The fields and columns that the options name.
    named: list[str]
    notices: Notices
    #: With one, a reader that can gives the records in a random order.
    seed: int | None
    #: The share of its records that has been given, where the cursor's place does not tell.
    share_given: float | None = None

    @cached_property
    def suffix(self) -> str:
        """That of the unpacked file."""
        name = PurePath(self.label.lower())
        return PurePath(name.stem).suffix if name.suffix in _PACKED else name.suffix

    @cached_property
    def start(self) -> str:
        """The first piece of `text`, which stays there."""
        first = next(self.text)
        self.text = itertools.chain([first], self.text)
        return first


@contextmanager
def os_errors_explained(label: str) -> Iterator[None]:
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


def decode(cursor: Cursor, label: str, encoding: str | None, notices: Notices) -> Iterator[str]:
    """The text, unpacked, in pieces, with LF line ends. A byte order mark overrides `encoding`."""
    binary = NoTextError(
        f"{label} is binary, not text; unpack or export it first, "
        "or give --encoding utf-16le if it is UTF-16 without a byte order mark."
    )
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    with os_errors_explained(label):
        unpack = next((f for magic, f in _UNPACKERS.items() if re.match(magic, cursor.head)), None)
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
            notices.warn(
                "Leaving out half a character.", f"{label} is cut off inside its last one."
            )
        yield newlines.decode("", final=True)


def _invalid(
    fault: str, error: UnicodeDecodeError, encoding: str | None, started: bool
) -> TextError:
    remedy = (
        "name the file's encoding with --encoding (windows-1252, for example), or save it as UTF-8"
    )
    rest = re.match(rb"[\x80-\xbf]+", error.object)
    if rest and not started and error.encoding == "utf-8":
        remedy = f"if it was cut inside a character, start at byte {rest.end() + 1}; else {remedy}"
    return TextError(f"{fault} is not valid {encoding or error.encoding}; {remedy}.")

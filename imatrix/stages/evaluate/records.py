"""A file that grows by a record for each chunk, and that a kill cannot damage.

It opens with a magic number, a version, a JSON header and a table of bytes. Records of one size
follow. The opening and each record end in their CRC-32.
"""

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from imatrix.errors import FormatError
from imatrix.formats.binary import Malformed, damaged, opened
from imatrix.store.outputs import on_disk

MAGIC = b"IMXEVAL\0"
#: The latest. A file has the lowest version that can hold it, so that older releases can read it.
VERSION = 2

_SIZES = struct.Struct("<IIQQ")  # The version, and the bytes of the header, the table and a record.
_CRC = struct.Struct("<I")
_MOST_HEADER_BYTES = 1 << 24
_MOST_TABLE_BYTES = 1 << 30
_BLOCK = 1 << 22  # A long chunk's record can be too large to hold.


@dataclass
class Records:
    path: Path
    header: dict[str, Any]
    table: bytes
    record_bytes: int
    start: int
    count: int  # Of whole records.
    version: int = 1

    @classmethod
    def open(cls, path: Path) -> Self:
        with opened(path, FormatError) as source:
            if source.take(len(MAGIC), "its header") != MAGIC:
                raise Malformed("is not a file from --save-base; check the path")
            version, *sizes = _SIZES.unpack(source.take(_SIZES.size, "its header"))
            if not 1 <= version <= VERSION:
                raise Malformed(
                    f"is damaged, or of version {version}, and this imatrix reads up to "
                    f"{VERSION}; upgrade imatrix, or save the base again"
                )
            if sizes[0] > _MOST_HEADER_BYTES or sizes[1] > _MOST_TABLE_BYTES:
                raise damaged("its header is larger than the limit")
            text = source.take(sizes[0], "its header")
            table = source.take(sizes[1], "its tokens")
            if zlib.crc32(source.data[: source.position]) != source.number("I", "its header"):
                raise damaged("its header does not match its checksum")
            try:
                header = json.loads(text)
            except (ValueError, RecursionError):
                header = None
            if not isinstance(header, dict):
                raise damaged("its header is no JSON object")
            count = source.remaining // (sizes[2] + _CRC.size)
            return cls(path, header, table, sizes[2], source.position, count, version)

    @classmethod
    def resume(
        cls,
        path: Path,
        header: Mapping[str, Any],
        table: bytes,
        record_bytes: int,
        version: int = 1,
    ) -> Self:
        """The file with its sound records, if it has this very opening. Otherwise a new one."""
        text = json.dumps(header, sort_keys=True).encode()
        opening = MAGIC + _SIZES.pack(version, len(text), len(table), record_bytes) + text + table
        opening += _CRC.pack(zlib.crc32(opening))
        records = cls(path, json.loads(text), table, record_bytes, len(opening), 0, version)
        with on_disk(path.parent):
            path.touch()
            with path.open("r+b") as file:
                if file.read(len(opening)) == opening:
                    while records._is_sound(file):
                        records.count += 1
                else:
                    file.seek(0)
                    file.write(opening)
                file.truncate(records.offset(records.count))
        return records

    def offset(self, index: int) -> int:
        return self.start + index * (self.record_bytes + _CRC.size)

    def read(self, index: int) -> bytes:
        self.verify(index)
        return self.read_part(index, 0, self.record_bytes)

    def verify(self, index: int) -> None:
        with self._reading(), self.path.open("rb") as file:
            file.seek(self.offset(index))
            if not self._is_sound(file):
                raise self._damaged(index)

    def read_part(self, index: int, start: int, length: int) -> bytes:
        """Nothing that comes of it may be kept until `verify` has passed."""
        with self._reading(), self.path.open("rb") as file:
            file.seek(self.offset(index) + start)
            data = file.read(length)
        if len(data) < length:
            raise self._damaged(index)
        return data

    def append(self, data: bytes) -> None:
        assert len(data) == self.record_bytes
        self.write_part(self.count, 0, data + _CRC.pack(zlib.crc32(data)))
        self.count += 1

    def write_part(self, index: int, start: int, data: bytes) -> None:
        """Any process may write the parts of later records. They count once they are sealed."""
        with on_disk(self.path.parent), self.path.open("r+b") as file:
            file.seek(self.offset(index) + start)
            file.write(data)

    def seal(self) -> None:
        """Ends the next record, all of whose parts are written."""
        with self._reading(), self.path.open("rb") as file:
            file.seek(self.offset(self.count))
            checksum = self._checksum(file)
        self.write_part(self.count, self.record_bytes, checksum)
        self.count += 1

    def move(self, target: Path) -> None:
        """Takes the place of `target`, which lies in the same folder."""
        with on_disk(self.path.parent):
            with self.path.open("r+b") as file:
                os.fsync(file.fileno())
            self.path = self.path.replace(target)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            raise FormatError(f"{self.path} cannot be read: {problem.strerror}.") from problem

    def _checksum(self, file: BinaryIO) -> bytes:
        """Of the record at the file's position."""
        checksum = 0
        for start in range(0, self.record_bytes, _BLOCK):
            block = file.read(min(_BLOCK, self.record_bytes - start))
            if not block:
                break
            checksum = zlib.crc32(block, checksum)
        return _CRC.pack(checksum)

    def _is_sound(self, file: BinaryIO) -> bool:
        return self._checksum(file) == file.read(_CRC.size)

    def _damaged(self, index: int) -> FormatError:
        fault = damaged(f"chunk {index + 1} does not match its checksum")
        return FormatError(f"{self.path} {fault}.")

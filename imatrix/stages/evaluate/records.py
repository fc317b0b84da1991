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
from typing import Any, Self

from imatrix.errors import FormatError
from imatrix.formats.binary import Malformed, damaged, opened
from imatrix.store.outputs import on_disk

MAGIC = b"IMXEVAL\0"
VERSION = 1

_SIZES = struct.Struct("<IIQQ")  # The version, and the bytes of the header, the table and a record.
_CRC = struct.Struct("<I")
_MOST_HEADER_BYTES = 1 << 24
_MOST_TABLE_BYTES = 1 << 30


@dataclass
class Records:
    path: Path
    header: dict[str, Any]
    table: bytes
    record_bytes: int
    start: int
    count: int  # Of whole records.

    @classmethod
    def open(cls, path: Path) -> Self:
        with opened(path, FormatError) as source:
            if source.take(len(MAGIC), "its header") != MAGIC:
                raise Malformed("is not a file from --save-base; check the path")
            version, *sizes = _SIZES.unpack(source.take(_SIZES.size, "its header"))
            if version != VERSION:
                raise Malformed(
                    f"is damaged, or of version {version}, and this imatrix reads {VERSION}; "
                    "upgrade imatrix, or save the base again"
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
            return cls(path, header, table, sizes[2], source.position, count)

    @classmethod
    def resume(cls, path: Path, header: Mapping[str, Any], table: bytes, record_bytes: int) -> Self:
        """The file with its sound records, if it has this very opening. Otherwise a new one."""
        text = json.dumps(header, sort_keys=True).encode()
        opening = MAGIC + _SIZES.pack(VERSION, len(text), len(table), record_bytes) + text + table
        opening += _CRC.pack(zlib.crc32(opening))
        records = cls(path, json.loads(text), table, record_bytes, len(opening), 0)
        with on_disk(path.parent):
            path.touch()
            with path.open("r+b") as file:
                if file.read(len(opening)) == opening:
                    while _sound(file.read(record_bytes + _CRC.size), record_bytes):
                        records.count += 1
                else:
                    file.seek(0)
                    file.write(opening)
                file.truncate(records.offset(records.count))
        return records

    def offset(self, index: int) -> int:
        return self.start + index * (self.record_bytes + _CRC.size)

    def read(self, index: int) -> bytes:
        with self._reading(), self.path.open("rb") as file:
            file.seek(self.offset(index))
            data = file.read(self.record_bytes + _CRC.size)
        if not _sound(data, self.record_bytes):
            raise FormatError(
                f"{self.path} {damaged(f'chunk {index + 1} does not match its checksum')}."
            )
        return data[: self.record_bytes]

    def append(self, data: bytes) -> None:
        assert len(data) == self.record_bytes
        with on_disk(self.path.parent), self.path.open("r+b") as file:
            file.seek(self.offset(self.count))
            file.write(data + _CRC.pack(zlib.crc32(data)))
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


def _sound(data: bytes, size: int) -> bool:
    return data[size:] == _CRC.pack(zlib.crc32(memoryview(data)[:size]))

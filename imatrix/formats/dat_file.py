"""An imatrix as a legacy .dat file: means times a number of calls, without shapes."""

import struct
from pathlib import Path

import numpy as np

from imatrix.formats.binary import Malformed, Reader, damaged
from imatrix.formats.gguf_file import MAX_ENTRIES, to_float32
from imatrix.matrix import Entry, Imatrix

CHUNK_SIZE = 512  # What llama.cpp assumes, since the file does not say.
MAX_NAME_BYTES = 1024
MAX_DATASET_BYTES = 1 << 16
_MAX_INT = (1 << 31) - 1


def read(reader: Reader, chunk_size: int) -> Imatrix:
    # The whole layout is checked before any values are read, so that a refusal is quick.
    layout = _layout(reader)
    matrix = Imatrix(chunk_size=chunk_size)
    _read_trailer(reader, matrix)
    for name, (calls, offset, size) in layout.items():
        squares = reader.floats(offset, size).reshape(1, -1)
        if calls == 0 and (squares == 1).all():
            matrix.entries[name] = Entry(np.zeros_like(squares), None, np.zeros(1, np.int64))
            matrix.metadata.setdefault("neutral", []).append(name)
        else:
            squares *= chunk_size
            matrix.entries[name] = Entry(squares, None, np.array([max(calls, 1) * chunk_size]))
    return matrix


def _layout(reader: Reader) -> dict[str, tuple[int, int, int]]:
    count = reader.number("i", "its header")
    if count == 0:
        raise Malformed("holds no entries; make it again")
    if not 0 < count <= MAX_ENTRIES:
        raise Malformed("is not an imatrix, or is damaged: it starts like neither GGUF nor .dat")
    layout: dict[str, tuple[int, int, int]] = {}
    for index in range(1, count + 1):
        what = f"entry {index} of {count}"
        name = reader.name(reader.number("i", what), MAX_NAME_BYTES, f"the name of {what}")
        calls = reader.number("i", what)
        size = reader.number("i", what)
        if not name or "\0" in name:
            raise damaged(f"{what} has no valid name")
        if name in layout:
            raise damaged(f"{name[:80]!r} occurs twice")
        if calls < 0 or size < 1:
            raise damaged(f"{name[:80]!r} claims {size} values from {calls} calls")
        layout[name] = calls, reader.skip(size * 4, what), size
    return layout


def _read_trailer(reader: Reader, matrix: Imatrix) -> None:
    if not reader.remaining:
        return
    matrix.chunk_count = reader.number("i", "its number of chunks")
    length = reader.number("i", "its dataset's name")
    if matrix.chunk_count < 0 or not 0 <= length <= MAX_DATASET_BYTES:
        raise damaged("what follows its entries is no number of chunks and dataset name")
    # A path, in whatever encoding its maker's system used.
    dataset = reader.take(length, "its dataset's name").decode(errors="replace")
    matrix.datasets = [dataset] if dataset else []
    if reader.remaining:
        raise damaged(f"{reader.remaining} bytes follow its end")


def write(matrix: Imatrix, datasets: list[str], path: Path) -> None:
    """Write `matrix`; a ValueError says what the format cannot hold."""
    chunk_size = matrix.chunk_size or CHUNK_SIZE
    with path.open("wb") as file:
        file.write(_integers(len(matrix)))
        for name in sorted(matrix):
            entry = matrix[name]
            encoded = name.encode()
            if len(encoded) > MAX_NAME_BYTES:
                raise ValueError(f"the name {name[:80]!r} is over {MAX_NAME_BYTES} bytes long")
            calls = -(-int(entry.counts.max()) // chunk_size)
            file.write(_integers(len(encoded)) + encoded + _integers(calls, entry.squares.size))
            file.write(to_float32(name, entry.importance * max(calls, 1)).data)
        dataset = ", ".join(datasets).encode()[:MAX_DATASET_BYTES]
        file.write(_integers(matrix.chunk_count, len(dataset)) + dataset)


def _integers(*numbers: int) -> bytes:
    if not all(0 <= number <= _MAX_INT for number in numbers):
        raise ValueError(f"a count of chunks or values is outside 0 to {_MAX_INT}")
    return struct.pack(f"<{len(numbers)}i", *numbers)

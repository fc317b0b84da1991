"""The header of any GGUF file, model or imatrix, validated as ggml validates it.

The gguf package's reader takes seconds over a large vocabulary, and believes damaged lengths.
"""

import math
import struct
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imatrix.formats.binary import Malformed, Reader, cut_off, damaged
from imatrix.ggml_types import BLOCKS

MAGIC = b"GGUF"
ALIGNMENT = 32
MAX_NAME_BYTES = 63
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
MAX_STRINGS = 1 << 22  # In all arrays together; a vocabulary and its merges stay under a million.
MAX_KEPT_ITEMS = 1 << 17
MAX_STRING_BYTES = 1 << 27

UINT32 = 4
STRING = 8
ARRAY = 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, int, int, int]
    """ggml's `ne`: columns first."""
    type: int
    path: Path
    offset: int
    """From the start of the file."""
    nbytes: int

    @property
    def matrices(self) -> int:
        return self.shape[2] * self.shape[3]


@dataclass
class Keys:
    values: dict[str, Any] = field(default_factory=dict)
    """Numbers and strings, and the arrays that were asked for."""
    types: dict[str, int] = field(default_factory=dict)
    array_lengths: dict[str, int] = field(default_factory=dict)
    array_spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Where each array's values start in the file, and how many bytes they take."""
    tensor_count: int = 0


def padded(nbytes: int) -> int:
    """The room that a tensor takes in a file that we or llama.cpp's quantizer write."""
    return nbytes + -nbytes % ALIGNMENT


def read_keys(reader: Reader, kept_arrays: Container[str] = ()) -> Keys:
    """Read from the magic number up to the list of tensors."""
    reader.skip(len(MAGIC), "its header")
    version = reader.number("I", "its header")
    if version in (2 << 24, 3 << 24):
        raise Malformed("is a big-endian GGUF file; convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise Malformed(f"is damaged, or of GGUF version {version}; only 2 and 3 can be read")
    keys = Keys(tensor_count=_count(reader, MAX_TENSORS, "tensors"))
    strings_left = MAX_STRINGS
    for _ in range(_count(reader, MAX_KEYS, "keys")):
        key = reader.name(reader.number("Q", "its keys"), 0xFFFF, "a key's name")
        if not key or key in keys.types:
            raise damaged(f"the key {key[:80]!r} is empty or occurs twice")
        what = f"the key {key[:80]!r}"
        kind = keys.types[key] = reader.number("I", what)
        if kind != ARRAY:
            keys.values[key] = _value(reader, kind, what)
            continue
        kind = reader.number("I", what)
        length = keys.array_lengths[key] = reader.number("Q", what)
        start = reader.position
        if kind == STRING and length > (MAX_KEPT_ITEMS if key in kept_arrays else strings_left):
            raise damaged(f"{what} claims {length} strings, which is past the limit")
        if key in kept_arrays and length <= MAX_KEPT_ITEMS:
            keys.values[key] = [_value(reader, kind, what) for _ in range(length)]
        elif kind == STRING:
            strings_left -= length
            _skip_strings(reader, length, what)
        else:
            reader.skip(length * struct.calcsize("<" + _scalar(kind, what)), what)
        keys.array_spans[key] = start, reader.position - start
    return keys


def read_tensors(
    reader: Reader, keys: Keys, path: Path, *, newer_types: bool = False
) -> dict[str, TensorInfo]:
    """Read the list of tensors that follows the keys, and check that their data is all there.

    With `newer_types`, one of a type past ours is left for the engine to judge, and its size is
    that of the room up to the next.
    """
    alignment = keys.values.get("general.alignment", ALIGNMENT)
    if keys.types.get("general.alignment", UINT32) != UINT32 or alignment.bit_count() != 1:
        raise damaged("its alignment is not a power of two")
    listed = [_tensor(reader, newer_types) for _ in range(keys.tensor_count)]
    start = reader.position + -reader.position % alignment
    tensors: dict[str, TensorInfo] = {}
    expected = 0
    bounds = [offset for _, _, _, offset, _ in listed] + [reader.size - start]
    for (name, shape, kind, offset, size), end in zip(listed, bounds[1:], strict=True):
        nbytes = max(end - offset, 1) if size is None else size
        if name in tensors:
            raise damaged(f"the tensor {name!r} occurs twice")
        # Tensors that cannot overlap cannot ask for more memory than the file's size.
        if offset != expected:
            raise damaged(f"the tensor {name!r} does not start where the one before it ends")
        if start + offset + nbytes > reader.size:
            raise cut_off(f"the tensor {name!r}")
        tensors[name] = TensorInfo(name, shape, kind, path, start + offset, nbytes)
        expected += nbytes + -nbytes % alignment
    return tensors


def _tensor(
    reader: Reader, newer_types: bool
) -> tuple[str, tuple[int, int, int, int], int, int, int | None]:
    what = "its list of tensors"
    name = reader.name(reader.number("Q", what), MAX_NAME_BYTES, "a tensor's name")
    dimensions = reader.number("I", what)
    if dimensions > 4:
        raise damaged(f"the tensor {name!r} has {dimensions} dimensions")
    layout = f"<{dimensions}QIQ"
    *sizes, kind, offset = struct.unpack(layout, reader.take(struct.calcsize(layout), what))
    columns, rows, third, fourth = (*sizes, 1, 1, 1, 1)[:4]
    if newer_types and kind > max(BLOCKS):
        return name, (columns, rows, third, fourth), kind, offset, None
    if kind not in BLOCKS:
        raise Malformed(
            f"is damaged, or made by a fork of llama.cpp: {name!r} has the unknown type {kind}"
        )
    values, nbytes = BLOCKS[kind]
    if columns % values:
        raise damaged(f"the rows of {name!r} are not whole blocks of {values} values")
    return name, (columns, rows, third, fourth), kind, offset, math.prod(sizes) // values * nbytes


def _count(reader: Reader, limit: int, things: str) -> int:
    count: int = reader.number("Q", "its header")
    if count > limit:
        raise damaged(f"it claims {count} {things}, where the limit is {limit}")
    return count


def _scalar(kind: int, what: str) -> str:
    if kind not in _SCALARS:
        raise damaged(f"{what} has the unknown type {kind}")
    return _SCALARS[kind]


def _value(reader: Reader, kind: int, what: str) -> Any:
    if kind != STRING:
        return reader.number(_scalar(kind, what), what)
    length = reader.number("Q", what)
    if length > MAX_STRING_BYTES:
        raise damaged(f"{what} claims {length} bytes, where the limit is {MAX_STRING_BYTES}")
    return reader.take(length, what).decode(errors="replace")


def _skip_strings(reader: Reader, count: int, what: str) -> None:
    # Locals, and one check at the end: this loop runs once for each token of a vocabulary.
    length_at = struct.Struct("<Q").unpack_from
    data = reader.data
    position = reader.position
    try:
        for _ in range(count):
            position += 8 + length_at(data, position)[0]
    except (struct.error, OverflowError):
        raise cut_off(what) from None
    reader.skip(position - reader.position, what)

"""Where the codes and the scales lie in a block, for the types whose weights lie on a grid.

In these types a weight is `scale · level + min`. Each weight has a code, which names its level, and
a group of 16 or 32 weights shares a scale and perhaps a min. The layouts are those of
ggml-common.h, and a test holds them against the gguf package's decoding.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.encode.jobs import Floats
from imatrix.ggml_types import TENSOR_TYPES

Places = NDArray[np.uint16]  # For each number, the place in the block of each bit, lowest first.
Indices = NDArray[np.intp]


class Field(NamedTuple):
    """A stored n stands for `((n ^ flip) − zero)` times the half at the byte `unit`.

    A field of 15 bits is that half's own magnitude.
    """

    places: Places
    unit: int = 0
    zero: int = 0
    flip: int = 0


class Grid(NamedTuple):
    levels: Floats
    codes: Field
    scales: Field
    steps: NDArray[np.int32]  # The pairs of steps from ggml's scale and min that are worth trying.
    mins: Field = Field(np.zeros((0, 0), np.uint16))
    sign: int = 0  # Of the mins.

    @property
    def group(self) -> int:
        return len(self.codes.places) // len(self.scales.places)


def bits(*pieces: tuple[Indices | int, Indices | int, int]) -> Places:
    """Each piece is a byte, a shift and a width."""
    places = [8 * byte + shift + bit for byte, shift, width in pieces for bit in range(width)]
    return np.ascontiguousarray(np.array(places, np.uint16).reshape(len(places), -1).T)


def packed(start: int, width: int, run: int, count: int = 256) -> tuple[Indices, Indices, int]:
    """Numbers that fill the low bits of `run` bytes, then their next bits, then the next bytes."""
    turn, byte = np.divmod(np.arange(count), run)
    return start + turn // (8 // width) * run + byte, turn % (8 // width) * width, width


def _half(byte: int) -> Field:
    return Field(bits((byte, 0, 15)), byte)


def _six(start: int, shift: int) -> Places:
    """The scales or the mins of Q4_K and Q5_K."""
    four = np.arange(4)
    later = bits((12 + four, shift, 4), (start + four, 6, 2))
    return np.concatenate([bits((start + four, 0, 6)), later])


def _even(count: int, first: int = 0) -> Floats:
    return np.arange(first, first + count, dtype=np.float32)


def _steps(scales: Iterable[int], mins: Iterable[int] = (0,)) -> NDArray[np.int32]:
    pairs = np.array(list(itertools.product(scales, mins)), np.int32)
    return np.resize(pairs, (len(pairs) + -len(pairs) % 4, 2))  # The kernel takes four at a time.


_UNEVEN = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
# fmt: off
_GRIDS = {
    "Q4_0": Grid(
        _even(16, -8), Field(bits(packed(2, 4, 16, 32))), _half(0), _steps(range(-224, 256, 24))),
    "IQ4_NL": Grid(
        _UNEVEN, Field(bits(packed(2, 4, 16, 32))), _half(0), _steps(range(-240, 336, 24))),
    "Q5_0": Grid(
        _even(32, -16), Field(bits(packed(6, 4, 16, 32), packed(2, 1, 1, 32))), _half(0),
        _steps(range(-120, 168, 12))),
    "Q4_1": Grid(
        _even(16), Field(bits(packed(4, 4, 16, 32))), _half(0),
        _steps(range(-120, 121, 40), range(-120, 121, 40)), _half(2), 1),
    "Q5_1": Grid(
        _even(32), Field(bits(packed(8, 4, 16, 32), packed(4, 1, 1, 32))), _half(0),
        _steps(range(-60, 61, 20), range(-60, 61, 20)), _half(2), 1),
    "Q2_K": Grid(
        _even(4), Field(bits(packed(16, 2, 32))), Field(bits((np.arange(16), 0, 4)), 80),
        _steps(range(-2, 3), range(-3, 4)), Field(bits((np.arange(16), 4, 4)), 82), -1),
    "Q3_K": Grid(
        _even(8, -4), Field(bits(packed(32, 2, 32), packed(0, 1, 32))),
        Field(bits(packed(96, 4, 8, 16), packed(104, 2, 4, 16)), 108, 32), _steps(range(-5, 7))),
    "Q4_K": Grid(
        _even(16), Field(bits(packed(16, 4, 32))), Field(_six(4, 0)),
        _steps(range(-3, 4), range(-4, 5)), Field(_six(8, 4), 2), -1),
    "Q5_K": Grid(
        _even(32), Field(bits(packed(48, 4, 32), packed(16, 1, 32))), Field(_six(4, 0)),
        _steps(range(-2, 4), range(-3, 5)), Field(_six(8, 4), 2), -1),
    "Q6_K": Grid(
        _even(64, -32), Field(bits(packed(0, 4, 64), packed(128, 2, 32))),
        Field(bits(packed(192, 8, 16, 16)), 208, 128, 128), _steps(range(-20, 28))),
    "IQ4_XS": Grid(
        _UNEVEN, Field(bits(packed(8, 4, 16))),
        Field(bits(packed(4, 4, 1, 8), packed(2, 2, 1, 8)), 0, 32), _steps(range(-5, 7))),
}
# fmt: on

#: By the type's number. Q8_0 is left out, since it has little error to pass on.
GRIDS = {TENSOR_TYPES[name]: grid for name, grid in _GRIDS.items()}

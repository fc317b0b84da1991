"""Where the numbers lie in a block of IQ2 or IQ3, whose weights come from a codebook.

In these types a weight is `unit · (2 · scale + 1) · sign · magnitude`. The magnitudes of 4 or 8
neighbours are one word of the codebook, and 16 or 32 weights share a scale. Where only seven of
eight signs are stored, an even number are negative. The layouts are those of ggml-common.h.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.encode.grid import Field, bits, packed
from imatrix.encode.jobs import Floats
from imatrix.engine.abi.blocks import Blocks
from imatrix.ggml_types import BLOCKS, TENSOR_TYPES

OCTET = 8  # Weights whose signs are stored together.
_BUNDLE = 4  # As in codebook.h.


class Layout(NamedTuple):
    words: Field
    signs: Field
    scales: Field

    @property
    def group(self) -> int:
        return 256 // len(self.scales.places)


class Codebook(NamedTuple):
    """A word has two halves, each numbered by its levels as digits, the first highest."""

    levels: Floats
    words: Floats
    #: Words with the same first half: that half, their second halves, and their numbers.
    bundles: NDArray[np.int32]
    # A first guess at a group's scale rests on these, which were fitted on Granite 4.0.
    usual: float  # The root mean square of weights that suit a scale of 1.
    grain: float  # A weight's mean squared error, as a share of the top level's square.


_EIGHT = np.arange(8)
_OCTETS = np.arange(32)


def _sevens(start: int, stride: int) -> Field:
    """Each 32 weights have four times seven signs, in 32 bits that end in their scale."""
    return Field(bits((start + _OCTETS // 4 * stride, _OCTETS % 4 * 7, 7)))


# fmt: off
_LAYOUTS = {
    "IQ2_XXS": Layout(
        Field(bits((2 + _OCTETS // 4 * 8 + _OCTETS % 4, 0, 8))), _sevens(6, 8),
        Field(bits((9 + 8 * _EIGHT, 4, 4)))),
    "IQ2_XS": Layout(
        Field(bits((2 + 2 * _OCTETS, 0, 9))), Field(bits((3 + 2 * _OCTETS, 1, 7))),
        Field(bits(packed(66, 4, 1, 16)))),
    "IQ2_S": Layout(
        Field(bits(packed(2, 8, 1, 32), packed(66, 2, 1, 32))), Field(bits(packed(34, 8, 1, 32))),
        Field(bits(packed(74, 4, 1, 16)))),
    "IQ3_XXS": Layout(
        Field(bits(packed(2, 8, 1, 64))), _sevens(66, 4), Field(bits((69 + 4 * _EIGHT, 4, 4)))),
    "IQ3_S": Layout(
        Field(bits(packed(2, 8, 1, 64), packed(66, 1, 1, 64))), Field(bits(packed(74, 8, 1, 32))),
        Field(bits(packed(106, 4, 1, 8)))),
}
# fmt: on

#: By the type's number.
LAYOUTS = {TENSOR_TYPES[name]: layout for name, layout in _LAYOUTS.items()}


@functools.cache
def codebook(kind: int) -> Codebook:
    words = _words(kind)
    levels, digits = np.unique(words, return_inverse=True)
    half = words.shape[1] // 2
    firsts, seconds = (digits.reshape(-1, 2, half) @ len(levels) ** np.arange(half)[::-1]).T
    bundles = []
    for first in np.unique(firsts):
        numbers = np.flatnonzero(firsts == first)
        numbers = np.resize(numbers, len(numbers) + -len(numbers) % _BUNDLE)
        bundles += [[first, *seconds[some], *some] for some in numbers.reshape(-1, _BUNDLE)]
    usual = 0.85 * float(np.sqrt(np.square(words).mean()))
    grain = 0.012 if len(levels) == 3 else 0.001
    return Codebook(levels, words, np.array(bundles, np.int32), usual, grain)


def _words(kind: int) -> Floats:
    """Each is read from a block that has a unit of 1, and begins with that word."""
    every = LAYOUTS[kind].words.places
    size, nbytes = BLOCKS[kind]
    numbers = np.arange(1 << every.shape[1])
    flags = np.zeros((len(numbers), 8 * nbytes), np.uint8)
    flags[:, every[0]] = numbers[:, None] >> np.arange(every.shape[1]) & 1
    data = np.packbits(flags, axis=1, bitorder="little")
    data[:, :2] = np.ones(1, "<f2").view(np.uint8)
    values = Blocks(kind).decode(data)
    return np.ascontiguousarray(values[:, : size // len(every)])

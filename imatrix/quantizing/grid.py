"""The values that a block's weights can take once its scales are fixed, and how to store a choice.

No type's layout is written down here. It is found by flipping each bit of a block and seeing which
values the decoder then changes: a bit that changes exactly one belongs to that weight's code.
"""

import contextlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.quantizing.jobs import Bytes, Codec, Floats

_MOST_BITS = 6  # Wider codes have little error to pass on.
_PROBES = 4


class Grid(NamedTuple):
    """A weight with the code `codes[i]` is low + (high − low) · `levels[i]`."""

    places: NDArray[np.intp]  # For each bit of a code, from the lowest: where each weight's lies.
    levels: Floats  # Ascending.
    codes: Bytes

    def ends(self, data: Bytes, codec: Codec) -> tuple[Floats, Floats]:
        """Low and high, which are the values for the code of zeros and that of ones."""
        bits = np.zeros(8 * data.shape[1], bool)
        bits[self.places] = True
        mask = np.packbits(bits, bitorder="little")
        return codec.decode(data & ~mask), codec.decode(data | mask)

    def holding(self, data: Bytes, chosen: Bytes) -> Bytes:
        """Blocks with the scales of `data`, and for each weight the level that is `chosen`."""
        bits = np.ascontiguousarray(np.unpackbits(data, axis=1, bitorder="little").T)
        codes = np.ascontiguousarray(self.codes[chosen].T)
        for bit, places in enumerate(self.places):
            bits[places] = codes >> bit & 1
        return np.packbits(np.ascontiguousarray(bits.T), axis=1, bitorder="little")


_known: dict[int, Grid | None] = {}


def grid_of(codec: Codec) -> Grid | None:
    """None for a type that has no such grid, as those with codebooks."""
    if codec.kind not in _known:
        _known[codec.kind] = _discover(codec)
    return _known[codec.kind]


def _discover(codec: Codec) -> Grid | None:
    random, size = np.random.default_rng(0), codec.size
    data = codec.encode(random.standard_normal((_PROBES, size), np.float32), np.ones(size, "f4"))
    flips = np.packbits(np.eye(8 * data.shape[1], dtype=bool), axis=1, bitorder="little")
    with np.errstate(all="ignore"), contextlib.suppress(ValueError):
        changed = np.any([codec.decode(b ^ flips) != codec.decode(b[None]) for b in data], axis=0)
        own = changed & (changed.sum(axis=1, keepdims=True) == 1)
        places = np.array([np.flatnonzero(column) for column in own.T]).T  # Raises if ragged.
        if not 2 <= len(places) <= _MOST_BITS:
            return None
        grid = _with_levels(_by_significance(places, data[:1], codec), data[:1], codec)
        chosen = random.integers(len(grid.levels), size=(_PROBES, size), dtype=np.uint8)
        low, high = grid.ends(data, codec)
        found = codec.decode(grid.holding(data, chosen))
        if np.allclose(found, low + (high - low) * grid.levels[chosen], atol=1e-4):
            return grid
    return None


def _values(places: NDArray[np.intp], codes: Bytes, block: Bytes, codec: Codec) -> Floats:
    """A row for each code, with every weight of the block set to it."""
    plain = Grid(places, np.zeros(0, np.float32), codes)
    chosen = np.repeat(np.arange(len(codes), dtype=np.uint8)[:, None], places.shape[1], axis=1)
    return codec.decode(plain.holding(np.repeat(block, len(codes), axis=0), chosen))


def _by_significance(places: NDArray[np.intp], block: Bytes, codec: Codec) -> NDArray[np.intp]:
    single = np.array([0, *(1 << bit for bit in range(len(places)))], np.uint8)
    values = _values(places, single, block, codec)
    return np.take_along_axis(places, np.argsort(np.abs(values[1:] - values[0]), axis=0), axis=0)


def _with_levels(places: NDArray[np.intp], block: Bytes, codec: Codec) -> Grid:
    values = _values(places, np.arange(1 << len(places), dtype=np.uint8), block, codec)[:, 0]
    levels = (values - values[0]) / (values[-1] - values[0])
    codes = np.argsort(levels, kind="stable")
    return Grid(places, levels[codes], codes.astype(np.uint8))

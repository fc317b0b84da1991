"""Error feedback within a block, for the types whose weights lie on a regular grid.

ggml's encoder fixes the block's scales. The codes are then chosen again, a column at a time, as
gptq.py does with whole blocks. A row keeps ggml's own codes unless the new ones err less.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.compute import kernel
from imatrix.quantizing.grid import Grid
from imatrix.quantizing.jobs import Bytes, Codec, Floats


class Block(NamedTuple):
    """A block's part S of the correlations. In `order` it is (I + gains) D (I + gains)ᵀ."""

    order: NDArray[np.int64]  # Heaviest first.
    gains: Floats
    root: Floats  # S is this times its transpose, in the columns' own order.

    @classmethod
    def of(cls, correlations: Floats) -> "Block":
        order = np.argsort(-correlations.diagonal(), kind="stable").astype(np.int64)
        backwards = np.ix_(order[::-1], order[::-1])
        upper = np.linalg.cholesky(correlations[backwards])[::-1, ::-1]
        gains, back = np.triu(upper / upper.diagonal(), 1), np.argsort(order)
        return cls(order, np.ascontiguousarray(gains), upper[back])

    def encode(self, values: Floats, importance: Floats, codec: Codec, grid: Grid) -> Bytes:
        library, data = kernel.load(), codec.encode(values, importance)
        assert library
        chosen = np.empty(values.shape, np.uint8)
        arrays = np.ascontiguousarray(values), *grid.ends(data, codec), chosen
        library.round_in_turn(
            *(*values.shape, self.order.ctypes.data, self.gains.ctypes.data),
            *(grid.levels.ctypes.data, len(grid.levels), *(array.ctypes.data for array in arrays)),
        )
        ours = grid.holding(data, chosen)
        better = self._errors(values, ours, codec) < self._errors(values, data, codec)
        return np.where(better[:, None], ours, data)

    def _errors(self, values: Floats, data: Bytes, codec: Codec) -> Floats:
        weighted = (values - codec.decode(data)) @ self.root
        return np.asarray(np.einsum("ij,ij->i", weighted, weighted))

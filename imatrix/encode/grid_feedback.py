"""Error feedback within a block, for the types whose weights lie on a grid.

ggml's encoder makes a first block. Then each group of weights tries the scales and mins around
ggml's. For each it chooses the codes a column at a time, as gptq.py does with whole blocks, and it
keeps the try that errs least after that feedback. A row keeps ggml's block unless ours errs less.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.encode.grid import Grid
from imatrix.encode.jobs import Bytes, Codec, Floats
from imatrix.engine.abi import kernel as abi
from imatrix.engine.compute import kernel


class Block(NamedTuple):
    """A block's part S of the correlations. In `order` it is (I + gains)ᵀ · costs · (I + gains)."""

    order: NDArray[np.int64]  # The heaviest group first, and in each the heaviest column.
    gains: Floats  # Strictly lower.
    costs: Floats

    @classmethod
    def of(cls, correlations: Floats, group: int) -> "Block":
        diagonal = correlations.diagonal().reshape(-1, group)
        groups = np.argsort(-diagonal.sum(axis=1), kind="stable")
        inner = np.argsort(-diagonal[groups], axis=1, kind="stable")
        order = (groups[:, None] * group + inner).ravel().astype(np.int64)
        upper = np.linalg.cholesky(correlations[order[::-1]][:, order[::-1]])[::-1, ::-1]
        gains = np.ascontiguousarray(np.triu(upper / upper.diagonal(), 1).T)
        return cls(order, gains, upper.diagonal() ** 2)

    def improve(self, values: Floats, data: Bytes, codec: Codec, grid: Grid) -> None:
        """Changes `data`, which holds a block for each row of `values`."""
        fields = (
            abi.Field(f.places.ctypes.data, f.places.shape[1], f.unit, f.flip, f.zero)
            for f in (grid.codes, grid.scales, grid.mins)
        )
        is_even = bool(np.ptp(grid.levels) == len(grid.levels) - 1)
        sizes = codec.size, grid.group, data.shape[1]
        arrays = np.ascontiguousarray(values), codec.decode(data), data
        library = kernel.load()
        assert library
        library.round_blocks(
            abi.Grid(*sizes, is_even, grid.sign, grid.levels.ctypes.data, *fields),
            abi.Feedback(*(array.ctypes.data for array in self)),
            *(len(grid.steps), grid.steps.ctypes.data, len(values)),
            *(array.ctypes.data for array in arrays),
        )

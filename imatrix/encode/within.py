"""Error feedback within one of ggml's blocks, by our kernel, for the types that it knows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.encode.codebook import LAYOUTS, OCTET, codebook
from imatrix.encode.grid import GRIDS, Field
from imatrix.encode.jobs import Bytes, Codec, Floats
from imatrix.engine.abi import kernel as abi
from imatrix.engine.compute import kernel
from imatrix.engine.compute.matmul import require_kernel
from imatrix.ggml_types import BLOCKS


def is_known(kind: int) -> bool:
    return (kind in GRIDS or kind in LAYOUTS) and bool(kernel.load())


class Block(NamedTuple):
    """A block's part S of the correlations. In `order` it is (I + gains)ᵀ · costs · (I + gains).

    The columns are rounded in steps of one, or of eight for a codebook.
    """

    order: NDArray[np.int64]  # The heaviest group first, and in each the heaviest step.
    gains: Floats  # Below the steps' squares on the diagonal.
    costs: Floats  # Those squares.

    @classmethod
    def of(cls, correlations: Floats, kind: int) -> "Block":
        group = GRIDS[kind].group if kind in GRIDS else LAYOUTS[kind].group
        step = 1 if kind in GRIDS else OCTET
        weights = correlations.diagonal().reshape(-1, group // step, step).sum(axis=2)
        groups = np.argsort(-weights.sum(axis=1), kind="stable")
        steps = groups[:, None] * (group // step) + np.argsort(-weights[groups], kind="stable")
        order = (steps.reshape(-1, 1) * step + np.arange(step)).ravel().astype(np.int64)
        upper = np.linalg.cholesky(correlations[order[::-1]][:, order[::-1]])[::-1, ::-1]
        bands = upper.T.reshape(-1, step, len(order))
        every = np.arange(len(bands))
        squares = bands.reshape(len(bands), step, -1, step)[every, :, every]
        gains = np.linalg.inv(squares) @ bands
        gains.reshape(len(bands), step, -1, step)[every, :, every] = 0
        return cls(order, gains, squares.transpose(0, 2, 1) @ squares)

    def encode(self, values: Floats, importance: Floats, codec: Codec) -> Bytes:
        """A block for each row. Raises FloatingPointError where the type cannot hold them."""
        if codec.kind in LAYOUTS:
            return self._from_codebook(values, codec.kind)
        data = codec.encode(values, importance)
        self._improve(values, data, codec)
        return data

    def _improve(self, values: Floats, data: Bytes, codec: Codec) -> None:
        """Changes `data`, which holds ggml's block for each row of `values`.

        Each group of weights tries the scales and mins around ggml's. For each it chooses the codes
        with feedback, a column at a time. A row keeps ggml's block unless the best try errs less.
        """
        grid = GRIDS[codec.kind]
        fields = map(_described, (grid.codes, grid.scales, grid.mins))
        is_even = bool(np.ptp(grid.levels) == len(grid.levels) - 1)
        levels = grid.levels.ctypes.data
        decoded = codec.decode(data)
        require_kernel().round_blocks(
            abi.Grid(codec.size, grid.group, data.shape[1], is_even, grid.sign, levels, *fields),
            self._feedback(),
            len(grid.steps),
            grid.steps.ctypes.data,
            len(values),
            values.ctypes.data,
            decoded.ctypes.data,
            data.ctypes.data,
        )

    def _from_codebook(self, values: Floats, kind: int) -> Bytes:
        layout = LAYOUTS[kind]
        book = codebook(kind)
        size, nbytes = BLOCKS[kind]
        described = abi.Codebook(
            size,
            layout.group,
            nbytes,
            book.words.shape[1],
            len(book.levels),
            len(book.bundles),
            *(array.ctypes.data for array in (book.levels, book.words, book.bundles)),
            *map(_described, layout),
            book.usual,
            book.grain,
        )
        data = np.zeros((len(values), nbytes), np.uint8)
        addresses = values.ctypes.data, data.ctypes.data
        require_kernel().encode_words(described, self._feedback(), len(values), *addresses)
        if not (np.isfinite(values).all() and np.isfinite(data[:, :2].view("<f2")).all()):
            raise FloatingPointError("a value is too large for the type")
        return data

    def _feedback(self) -> abi.Feedback:
        return abi.Feedback(*(array.ctypes.data for array in self))


def _described(field: Field) -> abi.Field:
    places = field.places
    return abi.Field(places.ctypes.data, places.shape[1], field.unit, field.flip, field.zero)

"""Which token each row of a multiplication's input belongs to."""

import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from imatrix.engine.graph.record import Node

NOWHERE = -1


class Positions(NamedTuple):
    """Where the rows of one multiplication lie among the tokens of a batch of chunks."""

    shape: tuple[int, ...]  # Of its input, without the columns, and the slowest axis first.
    axes: tuple[int, ...] | None  # Those that count tokens, if any do.
    first: int = 0  # The token that its graph starts at.

    @classmethod
    def of(cls, node: "Node", tokens: int | None, first: int = 0) -> "Positions":
        """In a graph of so many tokens, if that is known."""
        axes = None if tokens is None else _token_axes(node, tokens)
        return cls(node.input_shape[:0:-1], axes, first)

    def tokens(self) -> NDArray[np.int64]:
        if self.axes is None:
            return np.full(math.prod(self.shape), NOWHERE)
        sizes = [size if axis in self.axes else 1 for axis, size in enumerate(self.shape)]
        counted = self.first + np.arange(math.prod(sizes)).reshape(sizes)
        return np.broadcast_to(counted, self.shape).ravel()


def _token_axes(node: "Node", tokens: int) -> tuple[int, ...] | None:
    """The axes of its input that hold so many tokens together, if there is no doubt about them."""
    assert node.use
    shape = node.input_shape[:0:-1]
    free = [axis for axis, size in enumerate(shape) if size > 1]
    # ggml has a token's experts on the fastest axis, and a weight's heads on the next.
    if node.use.experts:
        free = [axis for axis in free if axis != 2]
    elif len(node.use.matrices) > 1:
        free = [axis for axis in free if axis != 1]
    fitting = [
        axes
        for count in range(len(free) + 1)
        for axes in itertools.combinations(free, count)
        if math.prod(shape[axis] for axis in axes) == tokens
    ]
    return fitting[0] if len(fitting) == 1 else None

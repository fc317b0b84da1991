"""Which rows of a matmul's input meet which matrix of its weight."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.tensor import Tensor, elements, op_name
from imatrix.errors import EngineError

Indices = NDArray[np.int64]


class Routing(NamedTuple):
    """Matrix `m` turns the rows `inputs[s]` into `outputs[s]`, for s = bounds[m]:bounds[m + 1]."""

    inputs: Indices
    outputs: Indices
    bounds: Indices

    def groups(self) -> Iterator[tuple[int, Indices, Indices]]:
        """Each matrix that gets any rows, with those rows and the rows that they become."""
        bounds = self.bounds.tolist()
        for matrix, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if stop > start:
                yield matrix, self.inputs[start:stop], self.outputs[start:stop]


def route(node: Tensor) -> Routing:
    weight = node.source(0)
    x = node.source(1)
    if op_name(node.op) == "MUL_MAT":
        return by_head(weight.shape, x.shape)
    return by_expert(elements(node.source(2))[0, 0], weight.ne[2], x.ne[1])


def _grouped(matrix_of_output: Indices, matrices: int) -> tuple[Indices, Indices]:
    order = np.argsort(matrix_of_output, kind="stable")
    return order, np.searchsorted(matrix_of_output[order], np.arange(matrices + 1))


@functools.lru_cache(maxsize=256)
def by_head(weight: tuple[int, ...], activations: tuple[int, ...]) -> Routing:
    """MUL_MAT, from its sources' shapes. Neighbouring heads share a matrix, as in ggml."""
    i3, i2, _ = np.indices(activations[:0:-1]).reshape(3, -1)
    matrix = i3 // (activations[3] // weight[3]) * weight[2] + i2 // (activations[2] // weight[2])
    order, bounds = _grouped(matrix, weight[2] * weight[3])
    return Routing(order, order, bounds)


def by_expert(ids: NDArray[np.int32], experts: int, rows_per_token: int) -> Routing:
    """MUL_MAT_ID, from its (tokens, slots) ids. An id of -1 sends a slot to no expert."""
    if ids.size and not -1 <= ids.min() <= ids.max() < experts:
        raise EngineError(f"the model routed a token to an expert outside its {experts}")
    order, bounds = _grouped(ids.astype(np.int64).ravel(), experts)
    token, slot = np.divmod(order, ids.shape[1])
    return Routing(token * rows_per_token + slot % rows_per_token, order, bounds)

"""Multiplies each row by a number of its own, as in weighting the experts' results.

The engine takes such a product one value at a time, at up to a fifth of a chunk's cost. The result
here is the same to the bit.
"""

import numpy as np

from imatrix.engine.abi.tensor import Tensor, elements
from imatrix.engine.compute.matmul import Multiplier
from imatrix.ggml_types import F32


def can_replace(node: Tensor) -> bool:
    """For a MUL node."""
    values, factors = node.source(0), node.source(1)
    plain = all(tensor.type == F32 and tensor.on_host for tensor in (node, values, factors))
    return plain and not node.view_src and factors.shape == (1, *values.shape[1:])


def multiply(node: Tensor, by: Multiplier) -> None:
    arrays = [elements(tensor) for tensor in (node.source(0), node.source(1), node)]
    step = -(-node.ne[2] // by.threads)

    def job(first: int) -> None:
        with np.errstate(all="ignore"):
            np.multiply(*(array[:, first : first + step] for array in arrays))

    list(by.map(job, range(0, node.ne[2], step or 1)))

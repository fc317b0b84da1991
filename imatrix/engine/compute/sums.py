"""Sums of a matmul's input as ggml operations, for any backend. Shapes are ggml's: columns first.

Backends may round a product's factors to half precision, where squares overflow and lose digits.
So each column is first scaled to fit, and is then split into two parts that half holds exactly.
"""

import math

import numpy as np

from imatrix.engine.abi.operations import Operations, Unfit
from imatrix.engine.abi.tensor import Tensor
from imatrix.ggml_types import F16, F32

_NORM = 128.0  # Of a scaled column, so that its squares add up to 16,384.
_SHIFT = 1024.0  # Lifts what half has lost into the range where half is precise.

Parts = dict[str, Tensor]


def by_matrix(ops: Operations, node: Tensor) -> Parts:
    """For MUL_MAT: the squares and the sums, shaped [columns, matrices]."""
    weight = node.source(0)
    x = node.source(1)
    if 1 < weight.ne[3] != x.ne[3]:
        raise Unfit("a weight is repeated along its fourth dimension")
    # Neighbouring heads share a matrix, so in this order each matrix's rows lie together.
    rows = ops.floats(ops.alias(x, (0, 1, 2, 3) if weight.ne[3] > 1 else (0, 1, 3, 2)))
    columns = x.ne[0]
    matrices = weight.ne[2] * weight.ne[3]
    across = _across(ops, ops.reshape_3d(rows, columns, _rows(x) // matrices, matrices))
    parts = {"squares": ops.sum_rows(ops.sqr(across)), "sums": ops.sum_rows(across)}
    return {name: ops.reshape_2d(part, columns, matrices) for name, part in parts.items()}


def by_expert(ops: Operations, node: Tensor) -> Parts:
    """For MUL_MAT_ID: those, and the counts. They are products with the one-hot routing."""
    experts = node.source(0).ne[2]
    x = node.source(1)
    ids = node.source(2)
    columns = x.ne[0]
    slots, tokens = ids.ne[:2]
    if x.ne[1] not in (1, slots):
        raise Unfit("a token's experts share some of its rows")
    chosen = ops.reshape_2d(ops.cast(ops.alias(ids), F32), slots * tokens, 1)
    numbers = ops.given(F32, np.arange(experts, dtype=np.float32)[:, None])
    distance = ops.abs(ops.sub(ops.repeat_4d(chosen, slots * tokens, experts, 1, 1), numbers))
    hot = ops.relu(ops.scale_bias(distance, -1, 1))
    if x.ne[1] < slots:
        hot = ops.sum_rows(ops.reshape_3d(hot, slots, tokens, experts))
    hot = ops.reshape_2d(hot, _rows(x), experts)
    scaled, unit = _scaled(ops, _across(ops, _flat(ops, x)))
    unit = ops.reshape_2d(unit, columns, 1)

    def summed(values: Tensor) -> Tensor:
        high, low = _split(ops, values)
        return ops.add(ops.product(high, hot), ops.scale(ops.product(low, hot), 1 / _SHIFT))

    return {
        "squares": ops.mul(summed(ops.sqr(scaled)), ops.sqr(unit)),
        "sums": ops.mul(summed(scaled), unit),
        "counts": ops.sum_rows(hot),
    }


def outer_products(ops: Operations, a: Tensor, b: Tensor) -> Tensor:
    """The sum of aᵀ b over their rows, shaped [columns of b, columns of a]."""

    def prepared(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scaled, unit = _scaled(ops, _across(ops, rows))
        return *_split(ops, scaled), unit

    b_high, b_low, b_unit = same = prepared(b)
    a_high, a_low, a_unit = same if a is b else prepared(a)
    mixed = ops.add(ops.product(b_high, a_low), ops.product(b_low, a_high))
    total = ops.add(ops.product(b_high, a_high), ops.scale(mixed, 1 / _SHIFT))
    return ops.mul(ops.mul(total, a_unit), ops.reshape_2d(b_unit, b.ne[0], 1))


def first_columns(ops: Operations, x: Tensor, count: int) -> Tensor:
    """Of every row, in the order in which the host would read them."""
    narrow = ops.alias(x)
    narrow.ne[0] = count
    return ops.cast(narrow, F32)


def _rows(x: Tensor) -> int:
    return math.prod(x.ne[1:])


def _flat(ops: Operations, x: Tensor) -> Tensor:
    return ops.reshape_2d(ops.floats(ops.alias(x)), x.ne[0], _rows(x))


def _across(ops: Operations, rows: Tensor) -> Tensor:
    """Transposed, since ggml sums and multiplies along the first dimension."""
    return ops.cont(ops.transpose(rows))


def _scaled(ops: Operations, across: Tensor) -> tuple[Tensor, Tensor]:
    """The columns in units that suit half precision, and those units."""
    unit = ops.sqrt(ops.scale_bias(ops.sum_rows(ops.sqr(across)), _NORM**-2, 1e-30))
    return ops.div(across, unit), unit


def _split(ops: Operations, values: Tensor) -> tuple[Tensor, Tensor]:
    high = ops.cast(ops.cast(values, F16), F32)
    return high, ops.scale(ops.sub(values, high), _SHIFT)

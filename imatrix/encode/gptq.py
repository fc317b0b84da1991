"""Error feedback: the columns still to be encoded make up for the error of those that are.

This is GPTQ (Frantar, Ashkboos, Hoefler and Alistarh 2022, arXiv:2210.17323, Algorithm 1), taking
one of ggml's blocks at a time where the paper takes one column. It lowers the error of a layer's
output, tr((W − Q) H (W − Q)ᵀ), where H sums x xᵀ over the layer's inputs.

The paper takes the upper Cholesky factor U of H⁻¹, and after block b subtracts
(w − q) U_bb⁻¹ U_b,later from the later columns. Here nothing large is inverted. With

    H = (I + F) S (I + F)ᵀ,    F strictly upper and S diagonal, both by blocks,

S_b is U_bb⁻¹ U_bb⁻ᵀ, and all that the paper has subtracted from block b by its turn leaves

    w_b = W_b + (W − Q)_earlier F_earlier,b.

The output's error is then the sum of (w_b − q_b) S_b (w_b − q_b)ᵀ, so the diagonal of S_b says
how much each column of the block matters. `Block` then lowers that error further.

With R for the rounding errors w − q, it follows that W − Q = R (I + F)⁻¹. So on any input x, seen
or not, the weight errs as plain rounding would on (I + F)⁻¹ x. That is shorter than x for inputs
like those in H, and the damping is raised until it is at most STRETCH times as long for any x.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.encode.jobs import STRETCH, Bytes, Codec, Floats, Subtract
from imatrix.encode.within import Block, is_known

# The paper's 0.01 fits the calibration text's domain at the expense of all others.
DAMPING = 0.15
_ITERATIONS = 8
_PANELS = 1024, 256  # Columns that take their part of a product together, before each block does.


class Feedback(NamedTuple):
    order: NDArray[np.intp]  # The blocks, heaviest first. The rest is in this order.
    gains: Floats  # F, above the diagonal blocks.
    importance: Floats  # The diagonal of S, shaped (blocks, block size).
    scale: np.float32  # The unit of H in all this.


def _subtract(target: Floats, a: Floats, b: Floats) -> None:
    target -= a @ b


def _turns(
    whole: slice, size: int, backwards: bool = False, widths: Sequence[int] = _PANELS
) -> Iterator[tuple[slice, slice, bool]]:
    """Visits ever narrower panels of columns, down to the blocks, so that products are large.

    Gives each with the finished columns that it has yet to take in, and whether it is a block.
    """
    width, *narrower = [each for each in widths if each > size and not each % size] + [size]
    starts = range(whole.start, whole.stop, width)
    for start in reversed(starts) if backwards else starts:
        part = slice(start, min(start + width, whole.stop))
        finished = slice(part.stop, whole.stop) if backwards else slice(whole.start, start)
        yield part, finished, not narrower
        if narrower:
            yield from _turns(part, size, backwards, narrower)


def _in_order(values: Floats, order: NDArray[np.intp]) -> Floats:
    """With their blocks of columns in that order."""
    return values.reshape(len(values), len(order), -1).take(order, axis=1).reshape(values.shape)


def damping(diagonal: Floats, rows: int) -> Floats:
    """What H's diagonal gains. The fewer rows were seen, the less their correlations count."""
    typical = np.median(diagonal[diagonal > 0])
    return np.asarray(diagonal * (DAMPING + len(diagonal) / rows) + DAMPING * typical, "f4")


def prepare(products: Floats, rows: int, size: int, subtract: Subtract = _subtract) -> Feedback:
    """From the sum of x xᵀ over `rows` inputs, for blocks of `size` columns."""
    diagonal = products.diagonal()
    if not (np.isfinite(products).all() and diagonal.max() > 0):
        raise FloatingPointError("the inputs are all zero, or not finite")
    order = np.argsort(-diagonal.reshape(-1, size).sum(axis=1, dtype=float), kind="stable")
    columns = (order[:, None] * size + np.arange(size)).ravel()
    # Only ratios count, and ggml's encoders take very small importances for none.
    scale = np.float32(diagonal.mean(dtype=float))
    usual = damping(diagonal[columns] / scale, rows)
    extra = 0
    while True:
        h = np.empty_like(products)
        for first in range(0, len(h), 256):
            some = slice(first, first + 256)
            np.divide(_in_order(products[columns[some]], order), scale, out=h[some])
        np.fill_diagonal(h, h.diagonal() + usual + extra)
        _factor(h, size, subtract)
        if _is_bounded(h, size):
            # The extra is to tame F alone, and must not level the importances.
            importance = np.maximum(h.diagonal() - extra, usual)
            return Feedback(order, h, importance.reshape(-1, size), scale)
        extra = max(1, 4 * extra)
        del h  # Before the next is made.


def _factor(h: Floats, size: int, subtract: Subtract) -> None:
    """In place, from the last block back: F goes above the diagonal, S on it, and S Fᵀ below."""
    for part, later, is_block in _turns(slice(0, len(h)), size, backwards=True):
        if later.start < later.stop:
            subtract(h[: part.stop, part], h[: part.stop, later], h[later, part])
        if is_block and part.start:
            earlier = slice(part.start)
            h[part, earlier] = h[earlier, part].T
            h[earlier, part] = h[earlier, part] @ np.linalg.inv(h[part, part])
    if not (h.diagonal() > 0).all():
        raise FloatingPointError("the correlations are not positive definite")


@np.errstate(all="ignore")  # What overflows is NaN, and so beyond any bound.
def _is_bounded(gains: Floats, size: int) -> bool:
    """Whether power iteration finds no input that (I + F)⁻¹ makes over STRETCH times as long."""
    x = np.random.default_rng(0).standard_normal((len(gains), 4), np.float32)
    starts = range(0, len(gains), size)
    for _ in range(_ITERATIONS):
        x /= np.linalg.norm(x, axis=0)
        for start in reversed(starts):  # Solves by I + F, and then by its transpose.
            block = slice(start, start + size)
            later = slice(start + size, None)
            x[block] -= gains[block, later] @ x[later]
        for start in starts:
            block = slice(start, start + size)
            later = slice(start + size, None)
            x[later] -= gains[block, later].T @ x[block]
        if not np.linalg.norm(x, axis=0).max() <= STRETCH**2:
            return False
    return True


def shift(feedback: Feedback, sums: Floats, subtract: Subtract = _subtract) -> Floats:
    """The matrix that best gives e from x: the sum of e xᵀ, which it overwrites, times H⁻¹.

    A column that is quiet on the calibration text could get any values, and so none gets over
    STRETCH times those of the columns that count.
    """
    gains = feedback.gains
    size = feedback.importance.shape[1]
    columns = (feedback.order[:, None] * size + np.arange(size)).ravel()
    every = slice(0, len(gains))
    z = _in_order(sums, feedback.order)
    z /= feedback.scale
    for part, later, _ in _turns(every, size, backwards=True):
        if later.start < later.stop:
            subtract(z[:, part], z[:, later], gains[part, later].T)
    sums[:] = 0
    for start in range(0, len(gains), size):
        block = slice(start, start + size)
        subtract(sums[:, block], z[:, block], -np.linalg.inv(gains[block, block]))
    del z
    for part, earlier, _ in _turns(every, size):
        if earlier.start < earlier.stop:
            subtract(sums[:, part], sums[:, earlier], gains[earlier, part])
    sums = _in_order(sums, np.argsort(feedback.order))
    squares = np.einsum("ij,ij->j", sums, sums)
    if limit := STRETCH**2 * np.average(squares[columns], weights=feedback.importance.ravel()):
        sums *= np.sqrt(limit / np.maximum(squares, limit))
    return sums


def diagonal_blocks(feedback: Feedback, kind: int) -> list[Block]:
    """For feedback within them, where the kernel can give that."""
    if not is_known(kind):
        return []
    size = feedback.importance.shape[1]
    parts = (slice(start, start + size) for start in range(0, len(feedback.gains), size))
    return [Block.of(feedback.gains[part, part], kind) for part in parts]


def quantize(
    weights: Floats, feedback: Feedback, codec: Codec, blocks: Sequence[Block] = ()
) -> Bytes:
    """Some rows of a weight, encoded. Each row is a problem of its own."""
    rows = len(weights)
    size = feedback.importance.shape[1]
    originals = _in_order(weights, feedback.order)
    aims = originals.copy()
    errors = np.empty_like(weights)  # W − Q. All three are in the order of encoding.
    encoded: list[Bytes] = []
    for part, earlier, is_block in _turns(slice(0, weights.shape[1]), size):
        if earlier.start < earlier.stop:
            aims[:, part] += errors[:, earlier] @ feedback.gains[earlier, part]
        if is_block:
            turn = len(encoded)
            target = np.ascontiguousarray(aims[:, part])
            if blocks:
                data = blocks[turn].encode(target, feedback.importance[turn], codec)
            else:
                data = codec.encode(target, feedback.importance[turn])
            errors[:, part] = originals[:, part] - codec.decode(data)
            encoded.append(data)
    return np.stack([encoded[turn] for turn in np.argsort(feedback.order)], axis=1).reshape(
        rows, -1
    )

"""How far the result still is from what endless text of the same kind would give.

The even and the odd chunks give two estimates, a and b, of each importance. Their mean is the
result, and its error is distributed like (a - b) / 2. A sample of the columns is enough to tell.
"""

import math

import numpy as np

from imatrix.analysis.coverage import coverage
from imatrix.pipeline.stats import ChunkStats


def error(total: ChunkStats) -> float | None:
    """The typical relative error of an importance; None until both halves have a chunk."""
    errors = []
    for name in sorted(total.even.keys() & total.odd.keys()):
        even = total.even[name]
        odd = total.odd[name]
        seen = (even.counts > 0) & (odd.counts > 0)
        a = even.importance[seen]
        b = odd.importance[seen]
        if (used := a + b > 0).any():
            errors.append(np.mean(np.abs(a - b)[used] / (a + b)[used]))
    # A run that went on from its finished output has samples of the later chunks only.
    sampled = total.matrix.chunk_count / total.good if total.good else 1
    return float(np.mean(errors)) * math.sqrt(sampled) if errors else None


def reached(total: ChunkStats, tolerance: float, in_strides: bool) -> bool:
    """Whether this is a point to judge at, the error is small and the experts are covered."""
    if total.taken != next_check(max(total.taken - 1, 0), in_strides):
        return False
    left = error(total)
    experts = coverage(total.matrix)
    return left is not None and left <= tolerance and (not experts or experts.covered)


def chunks_needed(chunks: int, error: float, tolerance: float) -> int:
    """In all. The error falls with the square root of the text's length."""
    return math.ceil(chunks * (error / tolerance) ** 2)


def next_check(position: int, in_strides: bool) -> int:
    """After how many chunks convergence is next judged.

    At fixed points, so that a run stops at the same one however it was divided or interrupted.
    Streaming reads the whole model between two of them, and a GPU's tasks are long, so there
    are fewer `in_strides`.
    """
    if in_strides:
        return max(32, 1 << position.bit_length())
    step = max(4, (1 << position.bit_length()) // 16)
    return max(8, (position // step + 1) * step)

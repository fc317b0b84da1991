"""How evenly the work is shared among a layer's attention heads, and among its experts."""

from dataclasses import dataclass

import numpy as np

from imatrix.analysis.coverage import expert_rows, expert_set
from imatrix.errors import FormatError, OptionError
from imatrix.matrix import AFTER_HEADS, PER_HEAD, Floats, Imatrix, Place, in_model_order

# Of the layer's median.
DEAD = 0.05
DOMINANT = 5


@dataclass(frozen=True)
class Balance:
    shares: list[float]
    """Each one's figure over the median, which a few huge or idle ones cannot move."""
    dead: list[int]
    dominant: list[int]

    @classmethod
    def of(cls, figures: Floats) -> "Balance":
        working = figures[np.isfinite(figures) & (figures > 0)]
        shares = figures / (np.median(working) if len(working) else 1)
        dead = np.flatnonzero(shares < DEAD)
        dominant = np.flatnonzero(shares > DOMINANT)
        return cls(shares.tolist(), dead.tolist(), dominant.tolist())


def of_heads(matrix: Imatrix) -> dict[str, Balance | None]:
    """By their mean importance, for each weight. None if their number is not recorded."""
    found: dict[str, Balance | None] = {}
    for name in in_model_order(matrix):
        if Place.of(name).kind not in (*AFTER_HEADS, *PER_HEAD) or not matrix[name].counts.any():
            continue
        try:
            with np.errstate(all="ignore"):
                found[name] = Balance.of(matrix.by_head(name).mean(axis=1))
        except FormatError:
            found[name] = None
        except OptionError:  # Its layer has no attention.
            continue
    return found


def of_experts(matrix: Imatrix) -> dict[str, Balance]:
    """By the rows that they saw. One weight stands for all of a layer that have as many experts."""
    rows = expert_rows(matrix)
    found = {}
    for name in in_model_order(matrix.keys() - matrix.neutral):
        key = expert_set(name, matrix[name])
        if matrix[name].has_experts and key in rows:
            found[name] = Balance.of(rows.pop(key).astype(float))
    return found

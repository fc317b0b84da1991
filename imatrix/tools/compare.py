"""How far two imatrices differ, and where."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from imatrix.formats.imatrices import ImatrixSource, given, warn_if_unfinished
from imatrix.matrix import Entry, in_model_order


@dataclass(frozen=True)
class Difference:
    name: str
    distance: float
    """NaN where the entries cannot be compared; `note` then says why."""
    worst_matrix: int | None = None
    """The expert or head that differs most, relative to its own size."""
    worst_column: int | None = None
    """The column that differs most in that matrix."""
    note: str | None = None


@dataclass(frozen=True)
class Comparison:
    max_distance: float
    """NaN if any entry cannot be compared, lest broken files pass for equal."""
    median_distance: float
    """Over the entries that can be compared."""
    only_in_first: list[str]
    only_in_second: list[str]
    entries: list[Difference]
    """Those in both, the most different first."""


def distance(a: Entry, b: Entry) -> float:
    """The L1 distance of the importances over the L1 norm of `b`'s; NaN if the sizes differ."""
    if not a.fits(b):
        return math.nan
    second = b.importance.ravel()
    with np.errstate(all="ignore"):
        gap = np.abs(a.importance.ravel() - second).sum()
        return float(gap / np.abs(second).sum()) if gap else 0.0


def compare(first: ImatrixSource, second: ImatrixSource) -> Comparison:
    """How far each entry of `first` is from that of `second`, which is the reference."""
    a, first_label = given(first, "the first")
    b, second_label = given(second, "the second")
    warn_if_unfinished(a, first_label)
    warn_if_unfinished(b, second_label)
    entries = [_difference(name, a[name], b[name]) for name in in_model_order(a.keys() & b.keys())]
    entries.sort(key=lambda entry: -math.inf if math.isnan(entry.distance) else -entry.distance)
    distances = [entry.distance for entry in entries if not math.isnan(entry.distance)]
    return Comparison(
        entries[0].distance if entries else math.nan,
        statistics.median(distances or [math.nan]),
        in_model_order(a.keys() - b.keys()),
        in_model_order(b.keys() - a.keys()),
        entries,
    )


def _difference(name: str, a: Entry, b: Entry) -> Difference:
    if not a.fits(b):
        return Difference(name, math.nan, note=f"{a.describe_shape()} against {b.describe_shape()}")
    matrices = max(a.matrices, b.matrices)
    first = a.importance.reshape(matrices, -1)
    second = b.importance.reshape(matrices, -1)
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return Difference(name, math.nan, note="values that are not finite")
    gaps = np.abs(first - second)
    if not gaps.any():
        return Difference(name, 0.0)
    with np.errstate(all="ignore"):
        worst = int(np.nanargmax(gaps.sum(axis=1) / np.abs(second).sum(axis=1)))
    note = None if second.any() else "all zeros in the second"
    column = int(gaps[worst].argmax())
    return Difference(name, distance(a, b), worst if matrices > 1 else None, column, note)

"""How far two imatrices differ, and where."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

import numpy as np

from imatrix.formats.file_kinds import PAGE
from imatrix.formats.imatrices import ImatrixSource, given, warn_if_unfinished
from imatrix.matrix import Entry, Imatrix, in_model_order
from imatrix.report import charts, page as pages
from imatrix.report.labels import file_names
from imatrix.report.tables import Table
from imatrix.report.text import counted, figure
from imatrix.store.outputs import claiming, replacing

_NAMED = 5
_ON_THE_PAGE = 30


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


def compare(
    first: ImatrixSource, second: ImatrixSource, *, html: str | PathLike[str] | None = None
) -> Comparison:
    """How far each entry of `first` is from that of `second`, which is the reference.

    `html` names a page to write, with a chart of the distances.
    """
    a, first_label = given(first, "the first")
    b, second_label = given(second, "the second")
    warn_if_unfinished(a, first_label)
    warn_if_unfinished(b, second_label)
    result = _comparison(a, b)
    if html is not None:
        inputs = [source for source in (first, second) if not isinstance(source, Imatrix)]
        with claiming(html, PAGE, inputs), replacing(html) as temporary:
            text = _page(result, *file_names([first_label, second_label]))
            temporary.write_text(text, encoding="utf-8")
    return result


def some_of(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def table(entries: Sequence[Difference]) -> Table:
    rows = [(e.name, e.distance, e.worst_matrix, e.worst_column) for e in entries]
    return Table(["Tensor", "Distance", "Worst expert/head", "Worst column"], rows)


def _page(result: Comparison, first: str, second: str) -> str:
    odd = [f"{entry.name} ({entry.note})" for entry in result.entries if entry.note]
    different = [entry for entry in result.entries if entry.distance and not entry.note]
    facts = {
        "In both": counted(len(result.entries), "entry", "entries"),
        "Median distance": figure(result.median_distance),
        "Largest distance": figure(result.max_distance),
        f"Only in {first}": some_of(result.only_in_first),
        f"Only in {second}": some_of(result.only_in_second),
        "Cannot be compared": some_of(odd),
    }
    note = (
        f"The sum of the absolute differences in importance, over the sum in {second}. "
        "0 means equal. Blank cells have no distance."
    )
    distances = charts.by_layer({entry.name: entry.distance for entry in result.entries})
    chart = charts.HeatMap("Distances", note, "layer", distances, log=False)
    listed = table(different[:_ON_THE_PAGE])
    return pages.page(
        f"Comparison of {first} with {second}", facts, [chart], listed, "Most different"
    )


def _comparison(a: Imatrix, b: Imatrix) -> Comparison:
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

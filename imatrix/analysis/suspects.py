"""Data in an imatrix that would stop the quantizer or mislead it. No model is needed to tell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from imatrix.analysis.coverage import RARE_ROWS
from imatrix.formats.shards import unfinished
from imatrix.matrix import Entry, Imatrix, in_model_order


@dataclass(frozen=True)
class Problem:
    tensor: str | None
    """None where the whole file is meant."""
    kind: str
    severity: str
    """"error" if llama-quantize fails, "warning" for weak data, "note" for what is as intended."""
    message: str
    """What is wrong and what to do, worded to follow the tensor's name and a colon."""


def find(matrix: Imatrix) -> list[Problem]:
    """The kinds are metadata, non-finite (errors); unfinished, negative, zeros, no-data,
    unseen-experts, rare-experts, guessed (warnings); and neutral (a note)."""
    problems = [
        Problem(None, "metadata", "error", f"{flaw}; `imatrix convert` writes a valid copy")
        for flaw in matrix.flaws
    ]
    for phrase in unfinished(matrix.metadata):
        message = f"{phrase}; finish it with `imatrix collect --resume`"
        problems.append(Problem(None, "unfinished", "warning", message))
    neutral = matrix.neutral
    for name in in_model_order(matrix):
        if name in neutral:
            message = "neutral entry: the model did not multiply by this weight"
            problems.append(Problem(name, "neutral", "note", message))
            continue
        for kind, message in (*_bad_values(matrix[name]), *_thin_data(matrix[name])):
            severity = "error" if kind == "non-finite" else "warning"
            problems.append(Problem(name, kind, severity, message))
    return problems


def _bad_values(entry: Entry) -> Iterator[tuple[str, str]]:
    importance = entry.importance
    if importance.min() > 0 and importance.max() < np.inf:
        return
    values = f"of {importance.size} values are"
    finite = np.isfinite(importance)
    if count := int((~finite).sum()):
        yield "non-finite", f"{count} {values} NaN or infinite; collect again from a BF16 model"
    if count := int((finite & (importance < 0)).sum()):
        yield "negative", f"{count} {values} negative, which no sum of squares is; collect again"
    zeros = importance == 0
    dead = np.flatnonzero(zeros.all(axis=1)).tolist()
    if zeros.all():
        yield "zeros", "all values are zero, which leaves the quantizer blind; collect again"
    elif dead:
        yield "zeros", f"{_which(entry, dead)} all zero; collect again"
    elif count := int(zeros.sum()):
        yield "zeros", f"{count} {values} zero, so those columns are quantized without care"


def _thin_data(entry: Entry) -> Iterator[tuple[str, str]]:
    unseen = np.flatnonzero(entry.counts == 0).tolist()
    if entry.guessed:
        which = _which(entry, unseen) if entry.matrices > 1 else "the values are"
        yield "guessed", f"{which} guessed, not measured; add more varied text"
    elif len(unseen) == entry.matrices:
        yield "no-data", "no activations were seen, so every importance is 1"
    elif unseen:
        yield "unseen-experts", f"{_which(entry, unseen)} never seen; add more varied text"
    rare = np.flatnonzero((entry.counts > 0) & (entry.counts < RARE_ROWS)).tolist()
    if rare and entry.has_experts:
        yield "rare-experts", f"{_which(entry, rare)} seen under {RARE_ROWS} times; add more text"


def _which(entry: Entry, rows: Sequence[int]) -> str:
    listed = ", ".join(map(str, rows[:6])) + (", ..." if len(rows) > 6 else "")
    things = "heads" if entry.per_head else "experts"
    verb = "is" if len(rows) == 1 else "are"
    return f"{len(rows)} of {entry.matrices} {things} ({listed}) {verb}"

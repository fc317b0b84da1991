"""How sure a mean is, and which models a text cannot tell apart."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from imatrix.evaluation.scores import Difference, Score

Values = NDArray[np.floating]


def differences(scores: Sequence[Score]) -> list[Difference]:
    """Of each pair that has divergences. They may come from different runs over one text."""
    measured = [score for score in scores if score.chunk_klds]
    return list(itertools.starmap(difference, itertools.combinations(measured, 2)))


def difference(first: Score, second: Score) -> Difference:
    paired = np.subtract(second.chunk_klds, first.chunk_klds)
    mean = float(paired.mean())
    return Difference(first.path, second.path, mean, standard_error(paired), within_noise(paired))


def neighbours(scores: Sequence[Score]) -> list[tuple[Score, Score]]:
    """Each model with the next by divergence, from the best on."""
    measured = (score for score in scores if score.chunk_klds)
    return list(itertools.pairwise(sorted(measured, key=lambda score: score.kld)))


def ties(scores: Sequence[Score]) -> list[list[str]]:
    """The paths of each two neighbours that the text cannot tell apart."""
    return [[a.path, b.path] for a, b in neighbours(scores) if difference(a, b).within_noise]


def standard_error(values: Values) -> float | None:
    """Of the mean, as if the values were independent."""
    return float(values.std(ddof=1) / math.sqrt(values.size)) if values.size > 1 else None


def within_noise(chunk_differences: Values) -> bool:
    """Whether a paired t-test at 95% leaves open which model is the better."""
    error = standard_error(chunk_differences)
    if error is None:
        return True
    return bool(abs(chunk_differences.mean()) <= _student(len(chunk_differences) - 1) * error)


def _student(freedom: int) -> float:
    """The t distribution's 97.5th percentile: its series in 1/n, which is off below n = 3."""
    series = 1.96 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3 + 1.59 / freedom**4
    return {1: 12.706, 2: 4.303}.get(freedom, series)

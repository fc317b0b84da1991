"""The result of an evaluation, and the totals that it is made from."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from imatrix.evaluation import divergence


@dataclass(frozen=True)
class Score:
    """One model's figures: NaN if its predictions are no numbers."""

    path: str
    bytes: int
    kld: float
    """The mean KL divergence from the base, in nats."""
    kld_error: float | None
    """Its standard error; None from a single chunk."""
    kld_p99: float
    same_top: float
    """The share of tokens, from 0 to 1, at which both find the same next token the likeliest."""
    perplexity: float


@dataclass(frozen=True)
class Difference:
    """Two models' divergences, paired chunk by chunk."""

    first: str
    second: str
    kld: float
    """The second's minus the first's: below 0, the second is closer to the base."""
    kld_error: float | None
    within_noise: bool


@dataclass(frozen=True)
class Evaluation:
    base: Score
    models: list[Score]
    """The quantized models, in the order given."""
    differences: list[Difference]
    """One for each pair of them."""
    chunks: int
    chunk_size: int
    tokens: int
    """Those scored."""
    seconds: float


class ModelStats:
    """What is kept of one model's chunks: a number each, and totals."""

    def __init__(self) -> None:
        self.divergences: list[float] = []
        self._totals = np.zeros(3)
        self._histogram = divergence.histogram(np.empty(0))

    def __len__(self) -> int:
        return len(self.divergences)

    def add(self, scored: divergence.Values) -> None:
        """Takes `divergence.score` of one chunk."""
        means = scored.mean(axis=1)
        self.divergences.append(float(means[0]))
        self._totals += means
        self._histogram += divergence.histogram(scored[0])

    def score(self, path: str, nbytes: int) -> Score:
        if not np.isfinite(self._totals).all():
            return Score(path, nbytes, math.nan, None, math.nan, math.nan, math.nan)
        kld, surprise, same_top = (self._totals / len(self)).tolist()
        return Score(
            path,
            nbytes,
            kld,
            divergence.standard_error(np.array(self.divergences)),
            divergence.percentile(self._histogram, 99),
            same_top,
            math.exp(surprise) if surprise < 700 else math.inf,
        )


def differences(scores: Sequence[Score], stats: Sequence[ModelStats]) -> list[Difference]:
    sound = [pair for pair in zip(scores, stats, strict=True) if not math.isnan(pair[0].kld)]
    found = []
    for (first, of_first), (second, of_second) in itertools.combinations(sound, 2):
        paired = np.subtract(of_second.divergences, of_first.divergences)
        error, unsure = divergence.standard_error(paired), divergence.within_noise(paired)
        found.append(Difference(first.path, second.path, float(paired.mean()), error, unsure))
    return found

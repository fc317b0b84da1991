"""From what was measured at each token or chunk to a model's figures, and how sure those are."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.evaluation.scores import Difference, Score
from imatrix.stages.evaluate import neighbours
from imatrix.stages.evaluate.passages import Passages

Values = NDArray[np.floating]

# For a model that predicts, a chunk's values are these rows, with a column for each scored token.
# For one that embeds, they are the one row of its embedding.
KLD, SURPRISE, SAME_TOP = ROWS = range(3)


def of_base(own: Values, embeds: bool) -> Values:
    """The values of a model that equals the base. `own` has `Base.own` for each chunk."""
    return own[:, None] if embeds else np.stack([np.zeros_like(own), own, np.ones_like(own)], 1)


def score(blank: Score, values: Values, own: Values, passages: Passages, embeds: bool) -> Score:
    """Fills in the figures of the whole text, and those of each source."""
    if not np.isfinite(values).all():
        return replace(blank, error=f"{blank.path} predicts NaN or infinity, so it has no figures.")
    if embeds:
        vectors = values[:, 0]
        by_chunk = np.vstack([neighbours.cosines(own, vectors), neighbours.agreement(own, vectors)])

    def over(some: NDArray[np.bool_], **fields: Any) -> Score:
        if embeds:
            found = _embedding(*by_chunk[:, some])
        else:
            found = _predicting(values[some], own[some], passages.counted[some])
        return replace(blank, chunks=int(some.sum()), **found, **fields)

    sources = [over(some, source=name) for name, some in passages.by_source().items()]
    return over(np.ones(len(values), bool), sources=sources)


def _predicting(values: Values, base_surprises: Values, counted: Any) -> dict[str, Any]:
    if not counted.any():
        return {}
    kld = values[:, KLD][counted].astype(float)
    surprises = values[:, SURPRISE][counted].astype(float)
    base_surprises = base_surprises[counted].astype(float)
    change = np.exp(-surprises) - np.exp(-base_surprises)
    median, p99, p999, most = np.percentile(kld, [50, 99, 99.9, 100]).tolist()
    perplexity = _exp(surprises.mean())
    error = standard_error(surprises)
    return {
        "kld": float(kld.mean()),
        "kld_error": standard_error(chunk_means(values, counted)),
        "kld_token_error": standard_error(kld),
        "kld_median": median,
        "kld_p99": p99,
        "kld_p999": p999,
        "kld_max": most,
        "same_top": float(values[:, SAME_TOP][counted].mean(dtype=float)),
        "perplexity": perplexity,
        "perplexity_error": error and perplexity * error,
        "perplexity_ratio": _exp(surprises.mean() - base_surprises.mean()),
        "delta_p": float(change.mean()),
        "delta_p_error": standard_error(change),
        "delta_p_rms": math.sqrt(np.square(change).mean()),
    }


def chunk_means(values: Values, counted: Any) -> Values:
    some = counted.any(axis=1)
    return np.asarray(values[some, KLD].mean(axis=1, dtype=float, where=counted[some]))


def _embedding(cosines: Values, same: Values, kept: Values, ranks: Values) -> dict[str, Any]:
    found = {
        "cosine": float(cosines.mean()),
        "cosine_error": standard_error(cosines),
        "cosine_min": float(cosines.min()),
    }
    means = {"same_top": same, "same_neighbours": kept, "rank_correlation": ranks}
    return found | {name: float(row.mean()) for name, row in means.items() if np.isfinite(row[0])}


def differences(measured: Sequence[tuple[str, Values]]) -> list[Difference]:
    """Takes each model's path and its mean divergence in each chunk."""
    found = []
    for (first, of_first), (second, of_second) in itertools.combinations(measured, 2):
        paired = of_second - of_first
        error = standard_error(paired)
        unsure = within_noise(paired)
        found.append(Difference(first, second, float(paired.mean()), error, unsure))
    return found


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


def _exp(power: float) -> float:
    return math.exp(power) if power < 700 else math.inf

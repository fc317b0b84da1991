"""From what was measured at each token or chunk to a model's figures, and how sure those are."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.evaluation.noise import standard_error
from imatrix.evaluation.scores import Score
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
    counted = passages.counted

    def over(some: NDArray[np.bool_], **fields: Any) -> Score:
        if embeds:
            found = _embedding(*by_chunk[:, some])
            found["tokens"] = int(some.sum()) * passages.size
        else:
            found = _predicting(values[some], own[some], counted[some])
        return replace(blank, chunks=int(some.sum()), **found, **fields)

    sources = [over(some, source=name) for name, some in passages.by_source().items()]
    return over(np.ones(len(values), bool), sources=sources)


def _predicting(values: Values, own: Values, counted: NDArray[np.bool_]) -> dict[str, Any]:
    if not counted.any():  # A source whose chunks end in images or sound.
        return {}
    kld = values[:, KLD][counted].astype(float)
    surprises = values[:, SURPRISE][counted].astype(float)
    base_surprises = own[counted].astype(float)
    by_chunk = _chunk_means(values[:, KLD], counted)
    change = np.exp(-surprises) - np.exp(-base_surprises)
    median, p99, p999, most = np.percentile(kld, [50, 99, 99.9, 100]).tolist()
    perplexity = _exp(surprises.mean())
    error = standard_error(surprises)
    return {
        "kld": float(kld.mean()),
        "kld_error": standard_error(by_chunk),
        "chunk_klds": by_chunk.tolist(),
        "tokens": len(kld),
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


def _chunk_means(values: Values, counted: NDArray[np.bool_]) -> Values:
    """A chunk with fewer tokens is moved towards the whole text's mean, in proportion.

    The plain mean of the results, and its standard error, are then those of the whole text.
    """
    sums = np.sum(values, axis=1, dtype=float, where=counted)
    counts = counted.sum(axis=1)
    mean = sums.sum() / counts.sum()
    return np.asarray(mean + (sums - mean * counts) / counts.mean())


def _embedding(cosines: Values, same: Values, kept: Values, ranks: Values) -> dict[str, Any]:
    found = {
        "cosine": float(cosines.mean()),
        "cosine_error": standard_error(cosines),
        "cosine_min": float(cosines.min()),
    }
    means = {"same_top": same, "same_neighbours": kept, "rank_correlation": ranks}
    return found | {name: float(row.mean()) for name, row in means.items() if np.isfinite(row[0])}


def _exp(power: float) -> float:
    return math.exp(power) if power < 700 else math.inf

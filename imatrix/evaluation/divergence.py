"""How far one model's predictions are from another's, and how sure that is. NumPy only."""

import math

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]  # (tokens, vocabulary)
Packed = NDArray[np.uint16]
Values = NDArray[np.float64]

_STEP = np.float32(2**-11)  # 16 bits of these reach 32 below the top logit: a chance of 1e-14.
_FLOOR = -1e4  # A masked token's logit is -inf, and 0 × inf is no number.

# Bins 0.2% wide, so that a percentile needs no list of all tokens.
_EDGES = np.geomspace(1e-10, 1e4, 16_000)


def pack(logits: Logits, targets: NDArray[np.int32]) -> tuple[Packed, Values]:
    """The logits as steps below the top one, and each target's surprise, -ln p."""
    shifted, log_total = _normalise(logits)
    surprise = log_total - shifted[np.arange(len(targets)), targets]
    shifted *= -1 / _STEP
    np.minimum(shifted, 65535, out=shifted)
    packed = np.rint(shifted, out=shifted).astype(np.uint16)
    # Rounding may tie a runner-up with the top token; only the top token gets 0.
    np.maximum(packed, 1, out=packed)
    packed[np.arange(len(packed)), logits.argmax(axis=1)] = 0
    return packed, surprise


def score(base: Packed, logits: Logits, targets: NDArray[np.int32]) -> Values:
    """Three rows, a column per token: KL(base ‖ model), surprise, and whether the tops agree."""
    shifted, log_total = _normalise(logits)
    surprise = log_total - shifted[np.arange(len(targets)), targets]
    # Normalising the base afresh leaves its rounding only a second-order effect.
    base_shifted = base * -_STEP
    weights = np.exp(base_shifted)
    base_total = weights.sum(axis=1).astype(np.float64)
    base_shifted -= shifted
    weights *= base_shifted
    divergence = weights.sum(axis=1) / base_total - np.log(base_total) + log_total
    same_top = base.argmin(axis=1) == logits.argmax(axis=1)
    return np.stack([np.maximum(divergence, 0), surprise, same_top])


def _normalise(logits: Logits) -> tuple[Logits, Values]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    np.maximum(shifted, _FLOOR, out=shifted)
    return shifted, np.log(np.exp(shifted).sum(axis=1).astype(np.float64))


def histogram(divergences: Values) -> NDArray[np.intp]:
    """Counts that add up over chunks, for `percentile`."""
    return np.bincount(np.searchsorted(_EDGES[:-1], divergences), minlength=len(_EDGES))


def percentile(counts: NDArray[np.intp], percent: float) -> float:
    """Interpolated between the two nearest tokens, like NumPy's and llama-perplexity's."""
    rank = percent / 100 * (counts.sum() - 1)
    bins = np.searchsorted(np.cumsum(counts), [math.floor(rank), math.ceil(rank)], side="right")
    low, high = np.where(bins > 0, np.sqrt(_EDGES[bins - 1] * _EDGES[bins]), 0)
    return float(low + (high - low) * (rank % 1))


def standard_error(chunk_means: Values) -> float | None:
    """Of the mean. The unit is the chunk, since its tokens share a context and a subject."""
    if len(chunk_means) < 2:
        return None
    return float(chunk_means.std(ddof=1) / math.sqrt(len(chunk_means)))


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

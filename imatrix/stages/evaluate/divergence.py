"""A small sketch of each of the base's predictions, and a model's KL divergence from it.

A sketch keeps a fixed number of the vocabulary's tokens, chosen by priority sampling (Duffield,
Lund and Thorup). Every token above some probability is kept: those are the head. The rest are the
tail, of which the sketch has the exact total and a sample, drawn in proportion to probability.
"""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from imatrix.engine.compute.softmax import Softmax

Values = NDArray[np.float64]
Tokens = NDArray[np.int32]
Sketches = NDArray[np.void]

FLOOR = -1e4  # A masked token's logit is -inf, and 0 × inf is no number.
MOST_TOKENS = 1 << 24  # In a vocabulary, since an id has three bytes.

_SHARE = 32
_LEAST_WIDTH = 1024
# A depth is a logit's distance below the top one. Its code is its square root, so the steps are
# finest where the probability is.
_DEEPEST = 40.0
_LAST_CODE = 65535
_DEPTHS = _DEEPEST * (np.arange(_LAST_CODE + 1) / _LAST_CODE) ** 2
_SLICE = 40_000  # Entries that are compared at a time, so that the temporaries stay in the cache.


def width(vocabulary: int) -> int:
    """How many tokens a sketch keeps."""
    return min(vocabulary, max(_LEAST_WIDTH, vocabulary // _SHARE))


def layout(kept: int, vocabulary: int) -> np.dtype[Any]:
    """One prediction's sketch, as it is stored. One of the whole vocabulary needs no ids."""
    listed = kept if kept < vocabulary else 0
    return np.dtype(
        [
            ("surprise", "<f4"),  # -ln p of the token that really follows.
            ("top", "<u4"),
            ("tail", "<f4"),  # Its probability, over that of the top token.
            ("cut", "<u2"),  # The last code that belongs to the head.
            ("codes", "<u2", (kept,)),
            ("low", "<u2", (listed,)),
            ("high", "u1", (listed,)),
        ]
    )


def sketch(base: "Softmax", targets: Tokens, kept: int, first_row: int = 0) -> Sketches:
    """Of a chunk's rows from `first_row` on. With `kept` at 0, only what a perplexity needs."""
    vocabulary = base.logits.shape[1]
    sketches = np.zeros(len(targets), layout(kept, vocabulary))
    sketches["surprise"] = surprises(base, targets)
    sketches["top"] = base.tops
    for row, logits in enumerate(base.logits if kept else ()):
        depths = logits[base.tops[row]] - logits
        if kept == vocabulary:
            sketches["codes"][row] = _codes(depths)
            sketches["cut"][row] = _LAST_CODE
            continue
        # Each prediction gets its own draw, which depends on the text alone.
        offset = (7919 * (first_row + row) + int(targets[row])) % vocabulary
        ranks = depths + _draws(vocabulary)[offset : offset + vocabulary]
        order = np.argpartition(ranks, kept)
        ids = np.sort(order[:kept])
        codes = _codes(depths[ids])
        cut = _codes(ranks[order[kept]])
        head = ids[codes <= cut]
        depths[head] = np.inf
        tail = np.exp(np.negative(depths, out=depths), out=depths).sum()
        sketches["tail"][row] = tail
        sketches["cut"][row] = cut
        sketches["codes"][row] = codes
        sketches["low"][row] = ids & 0xFFFF
        sketches["high"][row] = ids >> 16
    return sketches


def surprises(model: "Softmax", targets: Tokens) -> Values:
    return -np.maximum(model.log_probabilities(targets), FLOOR)


def from_sketches(sketches: Sketches, model: "Softmax") -> Values:
    """KL(base ‖ model) for each token, in nats."""
    step = max(1, _SLICE // sketches["codes"].shape[1])
    slices = (slice(start, start + step) for start in range(0, len(sketches), step))
    with np.errstate(all="ignore"):  # A broken model's NaN is reported by name.
        parts = [_estimate(sketches[s], model.logits[s], model.log_totals[s]) for s in slices]
    return np.maximum(np.concatenate(parts), 0)


def _estimate(sketches: Sketches, logits: NDArray[np.float32], log_totals: Values) -> Values:
    if sketches["low"].size:
        ids = sketches["high"].astype(np.intp) << 16 | sketches["low"]
        logits = logits.take(ids + logits.shape[1] * np.arange(len(ids))[:, None], mode="clip")
    codes = np.ascontiguousarray(sketches["codes"])
    head = codes <= sketches["cut"][:, None]
    depths = _DEPTHS.take(codes)
    # Normalising the base afresh leaves the rounding of its codes only a second-order effect.
    weights = np.exp(-depths) * head
    totals = weights.sum(axis=1) + sketches["tail"]
    log_q = np.maximum(logits - log_totals[:, None], FLOOR)
    gaps = -depths - np.log(totals)[:, None] - log_q
    tail_p = sketches["tail"] / totals
    tail_q = 1 - (np.exp(log_q) * head).sum(axis=1)
    of_head = (weights * gaps).sum(axis=1) / totals
    return np.asarray(of_head + tail_p * _mean_gap(gaps, ~head, tail_q / tail_p))


def _mean_gap(gaps: Values, sampled: NDArray[np.bool_], ratio: Values) -> Values:
    """The tail's mean of ln(p / q), from its sample. `ratio` is its true mean of q / p.

    By chance the sample's mean of q / p is off, and its mean gap is then off by about as much, so
    the one corrects the other. The correction stays within what chance explains: beyond that it
    comes from a few tokens that the model overrates, which count for little in the mean gap.
    """
    count = np.maximum(sampled.sum(axis=1), 1)
    gaps = gaps * sampled
    mean = gaps.sum(axis=1) / count
    spread = np.sqrt(np.maximum((gaps * gaps).sum(axis=1) / count - mean**2, 0))
    chance = 4 * spread / np.sqrt(count)
    off = np.log((np.exp(-gaps) * sampled).sum(axis=1) / count / ratio)
    return np.asarray(mean + np.clip(np.nan_to_num(off), -chance, chance))


def _codes(depths: Any) -> NDArray[np.uint16]:
    scaled = np.sqrt(np.clip(depths, 0, _DEEPEST) / _DEEPEST) * _LAST_CODE
    return np.asarray(np.rint(scaled), np.uint16)


@functools.lru_cache(maxsize=1)
def _draws(vocabulary: int) -> NDArray[np.float32]:
    """Logarithms of uniform numbers. They are below 0, so no token of the head can be left out."""
    return -np.random.default_rng(0).standard_exponential(2 * vocabulary, np.float32)

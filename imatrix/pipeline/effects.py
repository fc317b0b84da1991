"""How far a trial's copies move a model from the original, as means over a chunk's tokens."""

import numpy as np

from imatrix.pipeline.observations import Floats, lengths_of

JUDGED_TOKENS = 128  # The head is much of a small model's work, and more tokens change no plan.


def judged_tokens(size: int) -> slice:
    """Evenly from a chunk's second half, where each has some context."""
    return slice(size // 2, size, -(-(size - size // 2) // JUDGED_TOKENS))


@np.errstate(all="ignore")
def drift(original: Floats, ours: Floats) -> float | None:
    """The residual stream's squared error, relative to its length."""
    lengths = lengths_of(original)
    if not np.isfinite(lengths).all():  # No copy is to blame, and the chunk will be left out.
        return None
    return float(np.mean(lengths_of(ours - original) ** 2 / np.maximum(lengths**2, 1e-30)))


class Predictions:
    """The original model's."""

    @np.errstate(all="ignore")
    def __init__(self, logits: Floats) -> None:
        self._logits = logits.copy()
        self._chances = logits - logits.max(axis=1, keepdims=True)
        np.exp(self._chances, out=self._chances)
        self._chances /= self._chances.sum(axis=1, keepdims=True)
        self._is_masked = bool(np.isneginf(logits.min(initial=0)))

    @np.errstate(all="ignore")
    def divergence(self, logits: Floats) -> float:
        """With g for the gap between the logits, it is ln E[exp g] − E[g] under these chances.

        It is not finite if a logit is not, unless that token is masked in the original too.
        """
        terms = []
        for base, chances, ours in zip(self._logits, self._chances, logits, strict=True):
            gaps = ours - base
            if self._is_masked:
                gaps[np.isneginf(base) & np.isneginf(ours)] = 0
            gaps -= chances @ gaps
            excess = np.exp(np.minimum(gaps, 80))
            excess -= 1
            excess -= gaps
            terms.append(chances @ excess)
        return float(np.log1p(np.maximum(terms, 0), dtype=float).sum() / max(len(terms), 1))

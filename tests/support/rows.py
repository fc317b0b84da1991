"""What a program of its own would do with `imatrix.activations`, to check it by."""

import collections
from collections.abc import Iterable

import numpy as np

import imatrix

WITHIN = 1e-5


def assert_sums_equal(
    batches: Iterable[imatrix.Batch], collected: imatrix.Imatrix, within: float = WITHIN
) -> float:
    """Gives the largest gap in any one sum of squares, relative to that sum."""
    totals = {}
    for batch in batches:
        entry = collected[batch.name]
        empty = np.zeros_like(entry.squares), np.zeros_like(entry.sums), np.zeros_like(entry.counts)
        squares, sums, counts = totals.setdefault(batch.name, empty)
        for matrix in np.unique(batch.matrix):
            x = batch.rows[batch.matrix == matrix].astype(float)
            squares[matrix] += (x * x).sum(axis=0)
            sums[matrix] += x.sum(axis=0)
            counts[matrix] += len(x)
    expected = {name for name, entry in collected.items() if entry.counts.any()}
    assert totals.keys() == expected, totals.keys() ^ expected
    worst = 0.0
    for name, (squares, sums, counts) in totals.items():
        entry = collected[name]
        assert (counts == entry.counts).all(), f"counts of {name}"
        gaps = np.abs(squares - entry.squares) / np.where(entry.squares, entry.squares, 1)
        assert gaps.max() <= within, f"the rows of {name} sum to {gaps.max():.1e} from collect's"
        scale = np.sqrt(entry.squares * entry.counts[:, None])
        assert (np.abs(sums - entry.sums) <= within * scale).all(), f"sums of {name}"
        worst = max(worst, float(gaps.max()))
    return worst


def count_placed(batches: list[imatrix.Batch]) -> int:
    """The weights whose positions are proved by two chunks that begin alike.

    A causal model gives both the same rows up to the first token that differs. There is no proof
    for any other model, nor for chunks that have no common start.
    """
    parts = collections.defaultdict(list)
    for batch in batches:
        if (batch.position >= 0).all():
            parts[batch.name].append(batch)
    tokens = np.zeros((2, 1 + max(batch.position.max() for batch in batches)), int)
    for batch in next(iter(parts.values())):
        tokens[batch.chunk, batch.position] = batch.token
    shared = int(np.argmax(tokens[0] != tokens[1]))

    def agrees(name: str, stop: int) -> bool:
        first, second = (
            np.concatenate([b.rows[(b.chunk == chunk) & (b.position < stop)] for b in parts[name]])
            for chunk in (0, 1)
        )
        return first.shape == second.shape and np.allclose(first, second, 0, 1e-4 * first.std())

    if shared < 2 or not agrees(list(parts)[-1], 1):
        return 0
    for name in parts:
        assert agrees(name, shared), f"{name} has later tokens' rows before position {shared}"
    return sum(not agrees(name, shared + 1) for name in parts)

"""How far a model's embeddings are from the base's, and how that reorders their neighbours."""

import numpy as np
from numpy.typing import NDArray

NEAREST = 10
GROUP = 2048  # Chunks that are compared with each other, at a cost that grows with their square.

Vectors = NDArray[np.floating]


def cosines(base: Vectors, model: Vectors) -> NDArray[np.float64]:
    return np.asarray(np.clip((_unit(base) * _unit(model)).sum(axis=1), -1, 1))


def agreement(base: Vectors, model: Vectors) -> NDArray[np.float64]:
    """Each chunk ranks the others by cosine, under both models. NaN with fewer than three chunks.

    The three rows have a column for each chunk: whether the nearest is the same, the share of the
    `NEAREST` that stay among those, and Spearman's correlation of the two rankings.
    """
    if len(base) < 3:
        return np.full((3, len(base)), np.nan)
    groups = np.array_split(np.arange(len(base)), -(-len(base) // GROUP))
    return np.hstack([_within(_ranks(base[group]), _ranks(model[group])) for group in groups])


def _within(before: NDArray[np.intp], after: NDArray[np.intp]) -> NDArray[np.float64]:
    others = len(before) - 1
    nearest = min(NEAREST, others // 2)  # Of ten others, the ten nearest could never change.
    same = ((before == 0) & (after == 0)).sum(axis=1)
    kept = ((before < nearest) & (after < nearest)).sum(axis=1) / nearest
    squares = np.square(before - after, dtype=np.float64).sum(axis=1)
    return np.stack([same, kept, 1 - 6 * squares / (others * (others**2 - 1))])


def _ranks(vectors: Vectors) -> NDArray[np.intp]:
    """Row i has each chunk's place among the neighbours of chunk i, which itself comes last."""
    units = _unit(vectors)
    distances = -(units @ units.T)
    np.fill_diagonal(distances, np.inf)
    return distances.argsort(axis=1, kind="stable").argsort(axis=1)


def _unit(vectors: Vectors) -> NDArray[np.float64]:
    wide = vectors.astype(np.float64)
    return np.asarray(wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-300))

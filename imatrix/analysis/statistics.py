"""The figures of `llama-imatrix --show-statistics`, for each tensor and each layer.

They describe the mean activation where the file has sums of x, and otherwise the importance.
Experts never seen and values that are not finite are left out. An undefined figure is NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from imatrix.matrix import Entry, Floats, Imatrix, Place, in_model_order

_TINY = 1e-10  # Below this, llama-imatrix takes a deviation, an energy or a share for zero.

Figures = dict[str, float]
SPREAD = ("energy", "importance", "mean", "std", "skewness", "kurtosis", "entropy")
LIKENESS = ("gain", "l2_distance", "cosine", "pearson", "covariance")


@dataclass(frozen=True)
class Statistics:
    tensors: dict[str, Figures]
    """SPREAD, and LIKENESS to the same tensor in the nearest earlier layer."""
    layers: dict[str, Figures]
    """The energy and LIKENESS of all of a layer's tensors together, by "3", "enc.3" or "mtp0"."""


@dataclass(frozen=True)
class _Pair:
    """Sums over a tensor and its predecessor. A layer's figures come from its tensors' sums."""

    products: Floats
    """2 × 2: the dot products of the two vectors."""
    centred: Floats
    """The same, after subtracting each one's mean."""
    squared_distance: float
    size: int
    energies: tuple[float, float]
    elements: tuple[int, int]


def statistics(matrix: Imatrix) -> Statistics:
    labels = layer_labels(matrix)
    tensors: dict[str, Figures] = {}
    elements: dict[str, int] = {}
    energies: dict[str, float] = {}
    pairs: dict[str, list[_Pair]] = {}
    latest: dict[tuple[str, str, bool], str] = {}
    with np.errstate(all="ignore"):
        for name in in_model_order(matrix):
            figures, elements[name] = _spread(matrix[name])
            tensors[name] = figures | _likeness([])
            if not elements[name] or name not in labels:
                continue
            label = labels[name]
            place = Place.of(name)
            energies[label] = energies.get(label, 0) + figures["energy"]
            series = place.stack, place.kind, label.startswith("mtp")
            before = latest.get(series)
            latest[series] = name
            if before is None:
                continue
            energy = figures["energy"], tensors[before]["energy"]
            sizes = elements[name], elements[before]
            if pair := _pair(matrix[name], matrix[before], energy, sizes):
                tensors[name] |= _likeness([pair])
                if max(energy) <= _TINY:
                    tensors[name]["gain"] = 1.0
                if pair.products.any():
                    pairs.setdefault(label, []).append(pair)
        layers = {
            label: {"energy": energy} | _likeness(pairs.get(label, []))
            for label, energy in energies.items()
        }
    return Statistics(tensors, layers)


def layer_labels(matrix: Imatrix) -> dict[str, str]:
    """The layer of each entry that is in one. NextN layers are counted apart, as mtp0 and on."""
    places = {name: place for name in matrix if (place := Place.of(name)).layer is not None}
    layers = {name: place.layer or 0 for name, place in places.items()}
    marked = [layers[name] for name, place in places.items() if place.kind.startswith("nextn.")]
    first = min(marked, default=math.inf)
    if count := matrix.metadata.get("n_layer_nextn"):
        first = max(0, max(layers.values(), default=0) + 1 - count)
    return {
        name: f"mtp{layer - first}" if layer >= first else f"{places[name].stack}{layer}"
        for name, layer in layers.items()
    }


def _means(entry: Entry, of_x: bool) -> Floats:
    """Flat, and NaN where nothing was seen."""
    sums = entry.sums if of_x and entry.sums is not None else entry.squares
    return (sums / np.where(entry.counts > 0, entry.counts, np.nan)[:, None]).ravel()


def _finite(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    both = np.isfinite(first) & np.isfinite(second)
    return (first, second) if both.all() else (first[both], second[both])


def _spread(entry: Entry) -> tuple[Figures, int]:
    values, energy = _finite(_means(entry, of_x=True), _means(entry, of_x=False))
    size = values.size
    if not size:
        return dict.fromkeys(SPREAD, math.nan), 0
    deviations = values - values.mean()
    squares = deviations * deviations
    variance = squares.mean()
    varies = math.sqrt(variance) > _TINY
    shares = energy / energy[energy > 0].sum()
    shares = shares[(shares > _TINY) & (energy > 0)]
    figures = (
        energy.sum(),
        energy.mean(),
        values.mean(),
        math.sqrt(variance),
        (squares * deviations).mean() / variance**1.5 if varies else 0,
        (squares * squares).mean() / variance**2 - 3 if varies else 0,
        100 * abs((shares * np.log2(shares)).sum()) / math.log2(size) if size > 1 else math.nan,
    )
    return dict(zip(SPREAD, map(float, figures), strict=True)), size


def _pair(
    entry: Entry, before: Entry, energies: tuple[float, float], elements: tuple[int, int]
) -> _Pair | None:
    if entry.squares.size != before.squares.size:
        return None
    of_x = entry.sums is not None and before.sums is not None
    both = np.stack(_finite(_means(entry, of_x), _means(before, of_x)))
    if not both.size:
        return None
    centred = both - both.mean(axis=1, keepdims=True)
    distance = float(np.square(both[0] - both[1]).sum())
    return _Pair(_dots(both), _dots(centred), distance, both.shape[1], energies, elements)


def _dots(vectors: Floats) -> Floats:
    # Not a matmul: BLAS would wake its threads for each of thousands of small products.
    dots: Floats = np.einsum("ik,jk->ij", vectors, vectors)
    return dots


def _likeness(pairs: Sequence[_Pair]) -> Figures:
    if not pairs:
        return dict.fromkeys(LIKENESS, math.nan)
    centred = np.sum([pair.centred for pair in pairs], axis=0)
    size = sum(pair.size for pair in pairs)
    live = [pair for pair in pairs if pair.energies[1] > _TINY]
    energies = np.reshape([pair.energies for pair in live], (-1, 2)).sum(axis=0)
    power = energies / np.reshape([pair.elements for pair in live], (-1, 2)).sum(axis=0)
    figures = (
        np.sqrt(power[0] / power[1]),
        math.sqrt(sum(pair.squared_distance for pair in pairs)),
        _cosine(np.sum([pair.products for pair in pairs], axis=0)),
        _cosine(centred),
        centred[0, 1] / size if size > 1 else math.nan,
    )
    return dict(zip(LIKENESS, map(float, figures), strict=True))


def _cosine(dots: Floats) -> float:
    first, second = np.sqrt(dots.diagonal())
    if first > 0 and second > 0:
        return float(np.clip(dots[0, 1] / (first * second), -1, 1))
    return 0.0 if first > 0 or second > 0 else math.nan

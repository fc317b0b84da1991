"""How well the calibration text reached a model's experts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imatrix.matrix import Entry, Imatrix, Place, in_model_order

# The mean of x² over n Gaussian rows is off by about √(2/n): 18% here, and more for real rows.
RARE_ROWS = 64


@dataclass(frozen=True)
class Coverage:
    experts: int
    """In all layers together."""
    unseen: int
    rare: int
    """Seen, but in fewer than RARE_ROWS rows."""
    fewest_rows: int

    @property
    def covered(self) -> bool:
        return not (self.unseen or self.rare)

    def summary(self) -> str:
        seen = f"{self.experts - self.unseen}/{self.experts} experts seen"
        return f"{seen}, {self.rare} rarely" if self.rare else seen


def expert_set(name: str, entry: Entry) -> tuple[str, int]:
    """Equal for the weights of the same experts: their layer ("blk.3"), and how many they are."""
    place = Place.of(name)
    return name if place.layer is None else f"{place.stack}blk.{place.layer}", entry.matrices


def expert_rows(matrix: Imatrix) -> dict[tuple[str, int], NDArray[np.int64]]:
    """The rows that each expert saw, by `expert_set`.

    An expert has several tensors, and is only as well covered as the least of them.
    """
    layers: dict[tuple[str, int], NDArray[np.int64]] = {}
    names = {name for name, entry in matrix.items() if entry.has_experts} - matrix.neutral
    for name in in_model_order(names):
        counts = matrix[name].counts
        key = expert_set(name, matrix[name])
        layers[key] = np.minimum(layers.get(key, counts), counts)
    return layers


def coverage(matrix: Imatrix) -> Coverage | None:
    """None if no entry is divided into experts."""
    layers = expert_rows(matrix)
    if not layers:
        return None
    rows = np.concatenate(list(layers.values()))
    unseen = int((rows == 0).sum())
    return Coverage(len(rows), unseen, int((rows < RARE_ROWS).sum()) - unseen, int(rows.min()))

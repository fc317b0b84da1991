"""Rows that are picked from a table without being copied. Importable without the engine."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Gathered(NamedTuple):
    """Row i is `table[pages[i], places[i]] * factors[i]`. A row's values are adjacent."""

    table: Floats
    pages: NDArray[np.intp]
    places: NDArray[np.intp]
    factors: Floats

    @classmethod
    def of(cls, rows: Floats) -> Self:
        places = np.arange(len(rows))
        table = np.ascontiguousarray(rows)[None]
        return cls(table, np.zeros_like(places), places, np.ones(len(rows), np.float32))

    @property
    def columns(self) -> int:
        return int(self.table.shape[2])

    def values(self) -> Floats:
        rows: Floats = self.table[self.pages, self.places]
        rows *= self.factors[:, None]
        return rows

"""Rows that are picked from a table without being copied. Importable without the engine."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Spread = Callable[..., Iterable[Any]]  # As `map`, on all threads.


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

    def values(self, some: slice = slice(None), out: Floats | None = None) -> Floats:
        rows = self.table[self.pages[some], self.places[some]]
        return np.asarray(np.multiply(rows, self.factors[some, None], out=out))

"""Sums of x xᵀ: the correlations of a weight's inputs."""

import numpy as np
from numpy.typing import NDArray


class Products:
    def __init__(self, matrices: int, columns: int) -> None:
        self._total = np.zeros((matrices, columns, columns), np.float32)

    def add(self, matrix: int, rows: NDArray[np.float32]) -> None:
        self._total[matrix] += rows.T @ rows

    def total(self) -> NDArray[np.float32]:
        return self._total

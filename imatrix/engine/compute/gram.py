"""Adds x xᵀ over many rows to a sum, by the kernel and on all of a worker's threads."""

import numpy as np

from imatrix.engine.abi.kernel import Routes, Weight
from imatrix.engine.compute.kernel import STRIP
from imatrix.engine.compute.matmul import Floats, Multiplier, require_kernel, scratch

KIND = "correlations"


def add(backend: str, by: Multiplier, total: Floats, rows: Floats) -> None:
    """Only to the upper triangle, by strips. `backend` is kernel or int16.

    Each column gets scales of its own, so rounding to 16 bits needs no check for outliers.
    """
    plain, rows = require_kernel(), np.ascontiguousarray(rows)
    columns, length = rows.shape[1], -(-len(rows) // 32) * 32
    across = scratch(4 * columns * length, "across").reshape(columns, -1)
    plain.transposed(rows.ctypes.data, len(rows), columns, across.ctypes.data, length)
    library, x = plain, across
    if backend == "int16":
        library = require_kernel("INT16")
        x = scratch(columns * library.narrow_bytes(length), "narrowed").reshape(columns, -1)
        library.narrow(across.ctypes.data, 4 * length, columns, length, x.ctypes.data)
    weight = Weight(across.ctypes.data, 4 * length, columns, length, 1, 4, None)
    every = np.arange(columns, dtype=np.int64)

    def job(first: int) -> None:
        bounds = np.array([0, min(first + STRIP, columns)], np.int64)
        library.multiply(
            *(weight, Routes(*(each.ctypes.data for each in (every, bounds, every, every)), 1)),
            *(first, int(bounds[1]), x.ctypes.data, x.strides[0], total.ctypes.data),
            *(total.strides[0], 1, scratch(library.scratch_bytes()).ctypes.data),
        )

    list(by.map(job, range(0, columns, STRIP)[::-1]))

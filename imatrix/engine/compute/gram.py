"""Sums the outer products of many pairs of rows, on all threads or on a device."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.devices import available
from imatrix.engine.abi.kernel import Routes, Weight
from imatrix.engine.abi.operations import Operations, Unfit
from imatrix.engine.abi.tensor import elements
from imatrix.engine.compute import sums
from imatrix.engine.compute.matmul import Floats, Spread, narrowest, require_kernel, scratch
from imatrix.ggml_types import F16, F32

_STRIP = 128
_TOLERANCE = 1e-4
_CHECKED = 2  # Columns of each side.

# Gives rows a and b, a batch at a time. Where a is b, only half of the sum is computed.
Batches = Callable[[], Iterable[tuple[Floats, Floats]]]


class Gram:
    """Calling it gives the sum of aᵀ b. If the device fails, the host takes over for good."""

    def __init__(self, spread: Spread, matmul: str, device: str | None = None) -> None:
        self._spread = spread
        self._turn = threading.Lock()
        self._backend = matmul if matmul in ("blas", "kernel") else narrowest(F16)
        self._device = next((d.handle for d in available() if d.name == device), None)
        self._operations: Operations | None = None
        #: Why the device was given up, if it was.
        self.failure: str | None = None

    def __call__(self, batches: Batches) -> Floats:
        with self._turn:
            if self._device:
                try:
                    self._operations = self._operations or Operations(self._device)
                    return _on_device(self._operations, batches)
                except Unfit as reason:
                    self._device = None
                    self.failure = str(reason)
        return self._on_host(batches)

    def _on_host(self, batches: Batches) -> Floats:
        total = None
        half = False
        for a, b in batches():
            if total is None:
                total = np.zeros((a.shape[1], b.shape[1]), np.float32)
                half = a is b
            odd = a.shape[1] % 32 or b.shape[1] % 32
            job = _by_blas if odd or self._backend == "blas" else self._by_kernel
            list(self._spread(job(total, a, b), range(0, b.shape[1], _STRIP)[::-1]))
        assert total is not None
        if half:
            for stop in range(_STRIP, len(total), _STRIP):
                strip = slice(stop - _STRIP, stop)
                total[stop:, strip] = total[strip, stop:].T
        return total

    def _by_kernel(self, total: Floats, a: Floats, b: Floats) -> Callable[[int], None]:
        """Each column has its own scales, so rounding to 16 bits needs no check for outliers."""
        library = require_kernel()
        across = _across(b, "b")
        x = across if a is b else _across(a, "a")
        length = across.shape[1] // 4
        if self._backend == "int16":
            library = require_kernel("INT16")
            wide = x
            x = scratch(len(x) * library.narrow_bytes(length), "narrowed").reshape(len(x), -1)
            library.narrow(wide.ctypes.data, 4 * length, len(x), length, x.ctypes.data)
        every = np.arange(len(x), dtype=np.int64)

        def job(first: int) -> None:
            last = min(first + _STRIP, len(across))
            bounds = np.array([0, last if a is b else len(x)], np.int64)
            library.multiply(
                Weight(across.ctypes.data, 4 * length, len(across), length, 1, 4, None),
                Routes(*(each.ctypes.data for each in (every, bounds, every, every)), 1),
                first, last, x.ctypes.data, x.strides[0], total.ctypes.data, total.strides[0], 1,
                scratch(library.scratch_bytes()).ctypes.data,
            )  # fmt: skip

        return job


def _across(rows: Floats, use: str) -> NDArray[Any]:
    """Transposed, as bytes, with zeros up to a multiple of 32 rows."""
    rows = np.ascontiguousarray(rows)
    length = -(-len(rows) // 32) * 32
    across = scratch(4 * rows.shape[1] * length, use).reshape(rows.shape[1], -1)
    require_kernel().transposed(rows.ctypes.data, *rows.shape, across.ctypes.data, length)
    return across


def _by_blas(total: Floats, a: Floats, b: Floats) -> Callable[[int], None]:
    def job(first: int) -> None:
        strip = slice(first, first + _STRIP)
        upper = slice(first + _STRIP if a is b else None)
        with np.errstate(all="ignore"):  # Whoever takes the sum checks it.
            total[upper, strip] += a[:, upper].T @ b[:, strip]

    return job


def _on_device(ops: Operations, batches: Batches) -> Floats:
    """Only the total comes back. A corner of it is checked against the host's."""
    held = None
    corner = np.zeros(1)
    lengths = [np.zeros(1), np.zeros(1)]
    try:
        for a, b in batches():
            if held is None:
                held = ops.zeros({"total": (b.shape[1], a.shape[1])})
            ops.begin()
            right = ops.given(F32, b)
            part = sums.outer_products(ops, right if a is b else ops.given(F32, a), right)
            ops.compute(ops.add_inplace(ops.alias(held.tensors["total"]), part))
            some = [side[:, :_CHECKED].astype(float) for side in (a, b)]
            corner = corner + some[0].T @ some[1]
            lengths = [was + (new**2).sum(axis=0) for was, new in zip(lengths, some, strict=True)]
        assert held is not None
        total = np.array(elements(held.tensors["total"])[0, 0], np.float32)
    finally:
        if held is not None:
            held.close()
            ops.renew()
    gaps = np.abs(total[:_CHECKED, :_CHECKED] - corner)
    if not (gaps <= _TOLERANCE * np.sqrt(np.outer(*lengths))).all():
        raise Unfit(f"{ops.name} disagrees with the host on the correlations")
    return total

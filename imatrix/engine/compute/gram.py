"""The large products of fitting a weight, on all threads or on a device."""

import threading
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.devices import available
from imatrix.engine.abi.kernel import Kernel
from imatrix.engine.abi.operations import Operations, Unfit
from imatrix.engine.abi.tensor import elements
from imatrix.engine.compute import kernel, sums
from imatrix.engine.compute.matmul import Floats, Spread, narrowest, require_kernel, scratch
from imatrix.engine.gathered import Gathered
from imatrix.ggml_types import F16, F32

SOURCE = kernel.read_source("vectors", "gram")

_STRIP = 256  # As in gram.h. It does not depend on the threads, so neither do the results.
_WORTH_THREADS = 1 << 24  # Multiplications.
WORTH_A_DEVICE = 1 << 31
_TOLERANCE = 1e-4
_PRODUCT_TOLERANCE = 2e-3  # A device may round the factors to half precision.
_CHECKED = 2  # Columns of each side.

# Gives rows a and b, a batch at a time. Where a is b, only half of the sum is computed.
Batches = Callable[[], Iterable[tuple[Gathered, Gathered]]]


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
        total = self._try_device(lambda ops: _on_device(ops, batches))
        return self._on_host(batches) if total is None else total

    def subtract(self, target: Floats, a: Floats, b: Floats) -> None:
        """Takes a b from the target."""
        work = a.size * b.shape[1]
        if work >= WORTH_A_DEVICE:
            product = self._try_device(lambda ops: _product_on_device(ops, a, b))
            if product is not None:
                target -= product
                return

        @np.errstate(all="ignore")  # Whoever takes the result checks it.
        def job(first: int) -> None:
            target[first : first + _STRIP] -= a[first : first + _STRIP] @ b

        spread = self._spread if work >= _WORTH_THREADS else map
        list(spread(job, range(0, len(a), _STRIP)))

    def _try_device(self, compute: Callable[[Operations], Floats]) -> Floats | None:
        with self._turn:
            if self._device:
                try:
                    self._operations = self._operations or Operations(self._device)
                    return compute(self._operations)
                except Unfit as reason:
                    self._device = None
                    self.failure = str(reason)
        return None

    def _on_host(self, batches: Batches) -> Floats:
        total = None
        half = False
        for a, b in batches():
            if total is None:
                total = np.zeros((a.columns, b.columns), np.float32)
                half = a is b
            odd = a.columns % 32 or b.columns % 32
            job = _by_blas if odd or self._backend == "blas" else self._by_kernel
            list(self._spread(job(total, a, b), range(0, b.columns, _STRIP)[::-1]))
        assert total is not None

        def mirror(first: int) -> None:
            strip = slice(first, first + _STRIP)
            corner = total[strip, strip]
            np.copyto(corner, corner.T.copy(), where=np.tri(len(corner), dtype=bool))
            for later in range(strip.stop, len(total), _STRIP):
                total[later : later + _STRIP, strip] = total[strip, later : later + _STRIP].T

        if half:
            list(self._spread(mirror, range(0, len(total), _STRIP)))
        return total

    def _by_kernel(self, total: Floats, a: Gathered, b: Gathered) -> Callable[[int], None]:
        """Each column has its own scales, so rounding to 8 bits needs no check for outliers.

        It adds under 0.3% to the diagonal, which the damping dwarfs.
        """
        defines = ["INT8", "SMALL_SUMS"] if self._backend == "int16" else []
        library = require_kernel(*defines, source=SOURCE)
        right = self._packed(library, b, "b")
        left = right if a is b else self._packed(library, a, "a")

        def job(first: int) -> None:
            height = min(first + _STRIP, a.columns) if a is b else a.columns
            panels = left.ctypes.data, right.ctypes.data
            library.add_strip(*panels, len(b.places), height, b.columns, first, total.ctypes.data)

        return job

    def _packed(self, library: Kernel, rows: Gathered, use: str) -> NDArray[np.uint8]:
        count = len(rows.places)
        panels = scratch(library.panels_bytes(count, rows.columns), use)
        page, row, _ = rows.table.strides
        starts = np.asarray(rows.pages * page + rows.places * row, np.int64)
        addresses = [each.ctypes.data for each in (rows.table, starts, rows.factors)]

        def job(first: int) -> None:
            library.pack_strip(*addresses, count, rows.columns, first, panels.ctypes.data)

        list(self._spread(job, range(0, rows.columns, _STRIP)))
        return panels


def _values(a: Gathered, b: Gathered) -> tuple[Floats, Floats]:
    right = b.values()
    return right if a is b else a.values(), right


def _by_blas(total: Floats, a: Gathered, b: Gathered) -> Callable[[int], None]:
    left, right = _values(a, b)

    def job(first: int) -> None:
        strip = slice(first, first + _STRIP)
        upper = slice(first + _STRIP if a is b else None)
        with np.errstate(all="ignore"):  # Whoever takes the sum checks it.
            total[upper, strip] += left[:, upper].T @ right[:, strip]

    return job


def _product_on_device(ops: Operations, a: Floats, b: Floats) -> Floats:
    """A corner of it is checked against the host's."""
    ops.begin()
    if b.strides[0] < b.strides[1]:
        across = ops.given(F32, b.T)
    else:
        across = ops.cont(ops.transpose(ops.given(F32, b)))
    result = ops.product(across, ops.given(F32, a))
    ops.compute(result)
    product = np.array(elements(result)[0, 0], np.float32)
    left = a[:_CHECKED].astype(float)
    right = b[:, :_CHECKED].astype(float)
    lengths = np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=0))
    gaps = np.abs(product[:_CHECKED, :_CHECKED] - left @ right)
    if not ((gaps <= _PRODUCT_TOLERANCE * lengths).all() and np.isfinite(product).all()):
        raise Unfit(f"{ops.name} disagrees with the host on a product")
    return product


def _on_device(ops: Operations, batches: Batches) -> Floats:
    """Only the total comes back. A corner of it is checked against the host's."""
    held = None
    corner = np.zeros(1)
    lengths = [np.zeros(1), np.zeros(1)]
    try:
        for pair in batches():
            a, b = _values(*pair)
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

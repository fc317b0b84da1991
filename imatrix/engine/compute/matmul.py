"""Multiplies by a weight in the engine's place, straight into the node's memory."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.blocks import blocks_of
from imatrix.engine.abi.kernel import Kernel, Routes, Weight
from imatrix.engine.abi.tensor import Tensor, elements
from imatrix.engine.compute import kernel
from imatrix.engine.graph.routing import Indices, Routing
from imatrix.errors import EngineError
from imatrix.ggml_types import BF16, F16, F32, Q8_0

# NumPy takes so many of a matrix's values at a time, whatever the threads, for equal results.
_JOB_VALUES = 1 << 20
_local = threading.local()

Floats = NDArray[np.float32]
Spread = Callable[..., Iterable[Any]]


class Arithmetic(NamedTuple):
    """Narrower products than float32's, for which the kernel rounds the activations."""

    ready: int | None  # The type of weight that it multiplies as it is.
    tolerance: float | None  # A product with a larger relative error is done again in float32.


# BF16 rounds each value by itself, so outliers do it no harm.
NARROW = {
    "bf16": Arithmetic(BF16, None),
    "int16": Arithmetic(BF16, 0.005),
    "int8": Arithmetic(Q8_0, 0.1),
}


def scratch(size: int, use: str = "scratch") -> NDArray[np.uint8]:
    """On the heap, and one for each thread and use."""
    if len(getattr(_local, use, ())) < size:
        whole = np.empty(size + 64, np.uint8)
        setattr(_local, use, whole[-whole.ctypes.data % 64 :])
    return np.asarray(getattr(_local, use)[:size])


def require_kernel(*defines: str, source: bytes = kernel.SOURCE) -> Kernel:
    try:
        return kernel.load(*defines, source=source) or kernel.build(*defines, source=source)
    except EngineError as reason:
        raise EngineError(
            f"The matmul kernel needs a C compiler and a writable cache folder ({reason}); "
            "install GCC or Clang, or use --matmul blas."
        ) from None


def backends(kind: int) -> list[str]:
    """How this machine can multiply a weight of this type, the engine aside. The best is last."""
    if not blocks_of(kind).decodable:
        return []
    if not kernel.load():
        return ["blas"]
    if blocks_of(kind).size > 1:
        narrow = ["int8"] if _is_native("int8") else ["int16"]
    else:
        narrow = {BF16: ["int16", "bf16"], F16: ["int16"]}.get(kind, [])
    return ["blas", "kernel", *filter(_is_native, narrow)]


def narrowest(kind: int) -> str:
    """What is usually the fastest way, found without a clock."""
    offered = backends(kind)
    return offered[-1] if offered else "ggml"


def _is_native(backend: str) -> bool:
    library = kernel.load(backend.upper())
    return bool(library and not library.is_emulated())


def can_replace(node: Tensor) -> bool:
    """Whether a matmul node is plain host memory throughout, with whole rows of weight."""
    weight = node.source(0)
    blocks = blocks_of(weight.type)
    return (
        blocks.decodable
        and node.type == F32
        and not node.view_src
        and not node.op_params[1]  # A hint: the engine does something other than multiply.
        and not any(node.src[3:])
        and weight.nb[0] == blocks.nbytes
        and weight.nb[1] == weight.ne[0] // blocks.size * blocks.nbytes
        and all(tensor.on_host for tensor in (node, weight, node.source(1)))
    )


def can_scale_rows(node: Tensor) -> bool:
    """Whether a MUL node gives each row a factor, as in weighting the experts' results."""
    values = node.source(0)
    factors = node.source(1)
    plain = all(tensor.type == F32 and tensor.on_host for tensor in (node, values, factors))
    return plain and not node.view_src and factors.shape == (1, *values.shape[1:])


class Multiplier:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.map: Spread = ThreadPoolExecutor(threads).map if threads > 1 else map

    def multiply(
        self, backend: str, node: Tensor, x: Floats, routing: Routing, weight: Tensor | None = None
    ) -> None:
        """By the node's own weight, unless another of its shape is given."""
        weight = node.source(0) if weight is None else weight
        y = elements(node).reshape(-1, weight.ne[1])
        if routing.bounds[0]:
            y[routing.outputs[: routing.bounds[0]]] = 0  # Slots that were sent to no expert.
        product = _Product(weight, x, y, routing, self)
        if backend == "blas":
            product.by_blas()
        elif backend == "kernel" or weight.ne[0] % 32 or not product.narrowly(backend):
            product.by_kernel(require_kernel(), x, product.blocks.to_float)

    def scale_rows(self, node: Tensor) -> None:
        """The engine gives the same bits a value at a time, at up to a fifth of a chunk's cost."""
        arrays = [elements(tensor) for tensor in (node.source(0), node.source(1), node)]
        step = -(-node.ne[2] // self.threads)

        def job(first: int) -> None:
            with np.errstate(all="ignore"):
                np.multiply(*(array[:, first : first + step] for array in arrays))

        list(self.map(job, range(0, node.ne[2], step or 1)))


@functools.lru_cache(maxsize=256)
def _offsets(shape: tuple[int, int], strides: tuple[int, int]) -> Indices:
    """Of each matrix in a weight."""
    return (np.arange(shape[1])[:, None] * strides[1] + np.arange(shape[0]) * strides[0]).ravel()


class _Product:
    def __init__(self, weight: Tensor, x: Floats, y: Floats, routing: Routing, by: Multiplier):
        self.blocks = blocks_of(weight.type)
        self._weight = weight
        self._x = x
        self._y = y
        self._routing = routing
        self._by = by
        self._length, self._features, *matrices = weight.ne
        self._offsets = _offsets(tuple(matrices), tuple(weight.nb[2:]))

    def by_blas(self) -> None:
        x = self._x
        weight = self._weight
        height = max(128, _JOB_VALUES // self._length // 64 * 64)

        def job(place: tuple[tuple[int, Indices, Indices], int]) -> None:
            (matrix, inputs, outputs), first = place
            y = self._y[:, first : first + height]
            panel = scratch(4 * y.shape[1] * self._length).view(np.float32).reshape(y.shape[1], -1)
            address = weight.data + int(self._offsets[matrix]) + first * weight.nb[1]
            self.blocks.decode_from(address, panel)
            if len(inputs) == len(x) == len(y):  # Every row, and so in order.
                np.matmul(x, panel.T, out=y)
            else:
                y[outputs] = x[inputs] @ panel.T

        firsts = range(0, self._features, height)
        list(self._by.map(job, itertools.product(self._routing.groups(), firsts)))

    def by_kernel(self, library: Kernel, x: NDArray[Any], widen: int | None) -> None:
        """How the kernel's work is cut changes no bit of it, so one thread takes it whole."""
        weight = self._described(widen)
        matrices = len(self._offsets)
        threads = self._by.threads
        rows = x.ctypes.data, x.strides[0], self._y.ctypes.data, self._y.strides[0]
        wanted = 1 if threads == 1 else 4 * threads
        some = -(-matrices // wanted)
        height = -(-self._features * min(matrices, wanted) // wanted // 64) * 64

        def job(place: tuple[int, int]) -> None:
            matrix, first = place
            routes = self._routes(matrix, min(some, matrices - matrix))
            room = scratch(library.scratch_bytes()).ctypes.data
            last = min(first + height, self._features)
            library.multiply(weight, routes, first, last, *rows, 0, room)

        jobs = [(m, n) for m in range(0, matrices, some) for n in range(0, self._features, height)]
        list(self._by.map(job, jobs))

    def narrowly(self, backend: str) -> bool:
        """Tells whether the result is close enough to float32's, on these very activations."""
        library = require_kernel(backend.upper())
        ready, tolerance = NARROW[backend]
        x = self._x
        length = self._length
        widen = self.blocks.to_float
        size = library.narrow_bytes(length)
        step = -(-len(x) // self._by.threads)
        narrowed = scratch(size * len(x), "narrowed").reshape(-1, size)
        source = x.ctypes.data
        stride = x.strides[0]
        target = narrowed.ctypes.data

        def narrow(row: int) -> None:
            count = min(step, len(x) - row)
            library.narrow(source + row * stride, stride, count, length, target + row * size)

        list(self._by.map(narrow, range(0, len(x), step)))
        self.by_kernel(library, narrowed, None if self._weight.type == ready else widen)
        if not tolerance:
            return True
        error: float = library.largest_error(
            self._described(widen), self._routes(0, len(self._offsets)), target,
            source, stride, self._y.ctypes.data, self._y.strides[0],
            scratch(4 * length).ctypes.data,
        )  # fmt: skip
        return error <= tolerance

    def _described(self, widen: int | None) -> Weight:
        data = self._weight.data
        stride = self._weight.nb[1]
        size = self.blocks.size
        nbytes = self.blocks.nbytes
        return Weight(data, stride, self._features, self._length, size, nbytes, widen)

    def _routes(self, first: int, count: int) -> Routes:
        inputs, outputs, bounds = (array.ctypes.data for array in self._routing)
        offsets = self._offsets.ctypes.data
        return Routes(offsets + 8 * first, bounds + 8 * first, inputs, outputs, count)

"""Multiplies by a weight in the engine's place, straight into the node's memory."""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.engine import kernel
from imatrix.engine.library import function
from imatrix.engine.routing import Indices, Routing
from imatrix.engine.tensor import BF16, F16, F32, Tensor, elements
from imatrix.errors import EngineError

# A job is this many of one matrix's values. It does not depend on the threads, nor do the results.
_JOB_VALUES = 1 << 20
Widen = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
_local = threading.local()


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("unit", c_int64),
        ("interleave", c_int64),
        ("unit_bytes", c_size_t),
        ("quantized", ctypes.c_bool),
        ("to_float", c_void_p),
    )


class Encoding(NamedTuple):
    """A weight type: `unit` values take `unit_bytes`, and the function at `widen` decodes them."""

    unit: int
    unit_bytes: int
    widen: int | None


class Panel(NamedTuple):
    """Some neighbouring rows of one matrix of a weight."""

    address: int
    stride: int
    features: int
    length: int
    encoding: Encoding


Floats = NDArray[np.float32]
Product = Callable[[Panel, NDArray[Any], Indices, Floats, Indices], None]


@functools.cache
def encoding(kind: int) -> Encoding | None:
    """None for a type that ggml cannot decode."""
    traits = _Traits.from_address(function("ggml_get_type_traits", c_void_p, c_int)(kind))
    widen = traits.to_float
    if vectorized := {F16: "ggml_cpu_fp16_to_fp32", BF16: "ggml_cpu_bf16_to_fp32"}.get(kind):
        try:
            widen = ctypes.cast(function(vectorized, None), c_void_p).value
        except EngineError:  # The CPU backend is a plug-in in this build.
            widen = traits.to_float
    return Encoding(traits.unit, traits.unit_bytes, widen) if widen or kind == F32 else None


def scratch(size: int) -> NDArray[np.uint8]:
    """On the heap, and one for each thread."""
    if len(getattr(_local, "scratch", ())) < size:
        _local.scratch = np.empty(size, np.uint8)
    return np.asarray(_local.scratch[:size])


def _by_blas(panel: Panel, x: Floats, inputs: Indices, y: Floats, outputs: Indices) -> None:
    size = panel.features * panel.length
    weight = scratch(4 * size).view(np.float32).reshape(panel.features, -1)
    if panel.encoding.widen:
        Widen(panel.encoding.widen)(panel.address, weight.ctypes.data, size)
    else:
        ctypes.memmove(weight.ctypes.data, panel.address, 4 * size)
    if len(inputs) == len(x) == len(y):  # Every row, and so in order.
        np.matmul(x, weight.T, out=y)
    else:
        y[outputs] = x[inputs] @ weight.T


def _by_kernel(
    library: ctypes.CDLL,
    panel: Panel,
    x: NDArray[Any],
    inputs: Indices,
    y: Floats,
    outputs: Indices,
) -> None:
    library.multiply(
        *(panel.address, panel.stride, panel.features, panel.length),
        *(panel.encoding.widen, panel.encoding.unit, panel.encoding.unit_bytes),
        *(x.ctypes.data, x.strides[0], inputs.ctypes.data),
        *(y.ctypes.data, y.strides[0], outputs.ctypes.data),
        *(len(inputs), scratch(library.scratch_bytes()).ctypes.data),
    )


def require_kernel(*defines: str) -> ctypes.CDLL:
    if library := kernel.load(*defines):
        return library
    raise EngineError(
        "The matmul kernel needs a C compiler and a writable cache folder; "
        "install GCC or Clang, or use --matmul blas."
    )


def _product(way: str) -> Product:
    if way == "blas":
        return _by_blas
    return functools.partial(_by_kernel, require_kernel(*["PAIRS"] * (way == "bf16")))


def ways(kind: int, length: int) -> list[str]:
    """How this machine can multiply a weight of this type and row length, the engine aside."""
    if not encoding(kind):
        return []
    if not (library := kernel.load()):
        return ["blas"]
    pairs = kind == BF16 and length % 2 == 0 and library.has_bf16() and kernel.load("PAIRS")
    return ["blas", "kernel", "bf16"] if pairs else ["blas", "kernel"]


def can_replace(node: Tensor) -> bool:
    """Whether a matmul node is plain host memory throughout, with whole rows of weight."""
    weight = node.source(0)
    code = encoding(weight.type)
    return bool(
        code
        and node.type == F32
        and not node.view_src
        and not node.op_params[1]  # A hint: the engine does something other than multiply.
        and not any(node.src[3:])
        and weight.nb[:2] == [code.unit_bytes, weight.ne[0] // code.unit * code.unit_bytes]
        and all(tensor.on_host for tensor in (node, weight, node.source(1)))
    )


class Multiplier:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.map = ThreadPoolExecutor(threads).map if threads > 1 else map

    def multiply(self, way: str, node: Tensor, x: NDArray[Any], routing: Routing) -> None:
        weight, product = node.source(0), _product(way)
        code, length, features = encoding(weight.type), weight.ne[0], weight.ne[1]
        assert code
        height = max(128, _JOB_VALUES // length // 64 * 64)
        if way == "bf16":
            x, code, length = _to_pairs(x), Encoding(1, 4, None), length // 2
        y = elements(node).reshape(-1, features)
        y[routing.outputs[: routing.bounds[0]]] = 0  # Slots that were sent to no expert.
        data, (_, stride, nb2, nb3), heads = weight.data, weight.nb, weight.ne[2]

        def job(group: tuple[int, Indices, Indices], first: int) -> None:
            matrix, inputs, outputs = group
            address = data + matrix // heads * nb3 + matrix % heads * nb2 + first * stride
            panel = Panel(address, stride, min(height, features - first), length, code)
            product(panel, x, inputs, y[:, first : first + height], outputs)

        jobs = [
            (group, first) for group in routing.groups() for first in range(0, features, height)
        ]
        list(self.map(lambda arguments: job(*arguments), jobs))


def _to_pairs(x: Floats) -> NDArray[np.uint32]:
    pairs = np.empty((len(x), x.shape[1] // 2), np.uint32)
    x = np.ascontiguousarray(x)
    function("ggml_fp32_to_bf16_row", None, c_void_p, c_void_p, c_int64)(
        x.ctypes.data, pairs.ctypes.data, x.size
    )
    return pairs

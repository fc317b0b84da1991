"""Multiplies by a weight in the engine's place, straight into the node's memory."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.blocks import TypeTraits, to_bf16, type_traits
from imatrix.engine.abi.kernel import Kernel
from imatrix.engine.abi.tensor import Tensor, elements
from imatrix.engine.compute import kernel
from imatrix.engine.graph.routing import Indices, Routing
from imatrix.errors import EngineError
from imatrix.ggml_types import BF16, F32

# A job is this many of one matrix's values. It does not depend on the threads, nor do the results.
_JOB_VALUES = 1 << 20
_local = threading.local()


class Panel(NamedTuple):
    """Some neighbouring rows of one matrix of a weight."""

    address: int
    stride: int
    features: int
    length: int
    traits: TypeTraits


Floats = NDArray[np.float32]
Product = Callable[[Panel, NDArray[Any], Indices, Floats, Indices], None]


def scratch(size: int) -> NDArray[np.uint8]:
    """On the heap, and one for each thread."""
    if len(getattr(_local, "scratch", ())) < size:
        _local.scratch = np.empty(size, np.uint8)
    return np.asarray(_local.scratch[:size])


def _by_blas(panel: Panel, x: Floats, inputs: Indices, y: Floats, outputs: Indices) -> None:
    size = panel.features * panel.length
    weight = scratch(4 * size).view(np.float32).reshape(panel.features, -1)
    panel.traits.decode(panel.address, weight)
    if len(inputs) == len(x) == len(y):  # Every row, and so in order.
        np.matmul(x, weight.T, out=y)
    else:
        y[outputs] = x[inputs] @ weight.T


def _by_kernel(
    library: Kernel,
    panel: Panel,
    x: NDArray[Any],
    inputs: Indices,
    y: Floats,
    outputs: Indices,
) -> None:
    library.multiply(
        *(panel.address, panel.stride, panel.features, panel.length),
        *(panel.traits.to_float, panel.traits.block_size, panel.traits.block_bytes),
        *(x.ctypes.data, x.strides[0], inputs.ctypes.data),
        *(y.ctypes.data, y.strides[0], outputs.ctypes.data),
        *(len(inputs), scratch(library.scratch_bytes()).ctypes.data),
    )


def require_kernel(*defines: str) -> Kernel:
    try:
        return kernel.load(*defines) or kernel.build(*defines)
    except EngineError as reason:
        raise EngineError(
            f"The matmul kernel needs a C compiler and a writable cache folder ({reason}); "
            "install GCC or Clang, or use --matmul blas."
        ) from None


def _product(backend: str) -> Product:
    if backend == "blas":
        return _by_blas
    return functools.partial(_by_kernel, require_kernel(*["PAIRS"] * (backend == "bf16")))


def backends(kind: int, length: int) -> list[str]:
    """How this machine can multiply a weight of this type and row length, the engine aside."""
    if not type_traits(kind):
        return []
    if not (library := kernel.load()):
        return ["blas"]
    pairs = kind == BF16 and length % 2 == 0 and library.has_bf16() and kernel.load("PAIRS")
    return ["blas", "kernel", "bf16"] if pairs else ["blas", "kernel"]


def can_replace(node: Tensor) -> bool:
    """Whether a matmul node is plain host memory throughout, with whole rows of weight."""
    weight = node.source(0)
    traits = type_traits(weight.type)
    return bool(
        traits
        and node.type == F32
        and not node.view_src
        and not node.op_params[1]  # A hint: the engine does something other than multiply.
        and not any(node.src[3:])
        and weight.nb[0] == traits.block_bytes
        and weight.nb[1] == weight.ne[0] // traits.block_size * traits.block_bytes
        and all(tensor.on_host for tensor in (node, weight, node.source(1)))
    )


class Multiplier:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.map = ThreadPoolExecutor(threads).map if threads > 1 else map

    def multiply(self, backend: str, node: Tensor, x: NDArray[Any], routing: Routing) -> None:
        weight, product = node.source(0), _product(backend)
        traits, length, features = type_traits(weight.type), weight.ne[0], weight.ne[1]
        assert traits
        height = max(128, _JOB_VALUES // length // 64 * 64)
        if backend == "bf16":
            x, traits, length = to_bf16(x).view(np.uint32), TypeTraits(1, 4, None), length // 2
        y = elements(node).reshape(-1, features)
        y[routing.outputs[: routing.bounds[0]]] = 0  # Slots that were sent to no expert.
        data, (_, stride, nb2, nb3), heads = weight.data, weight.nb, weight.ne[2]

        def job(group: tuple[int, Indices, Indices], first: int) -> None:
            matrix, inputs, outputs = group
            address = data + matrix // heads * nb3 + matrix % heads * nb2 + first * stride
            panel = Panel(address, stride, min(height, features - first), length, traits)
            product(panel, x, inputs, y[:, first : first + height], outputs)

        jobs = [
            (group, first) for group in routing.groups() for first in range(0, features, height)
        ]
        list(self.map(lambda arguments: job(*arguments), jobs))

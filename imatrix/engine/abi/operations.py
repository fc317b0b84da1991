"""Small graphs of our own, computed on a device beside the model's."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import Tensor, at, fill, new_tensor, op_name
from imatrix.errors import EngineError
from imatrix.ggml_types import F32

_MOST_NODES = 128
_PRECISION_SETTERS = "ggml_prec_set_acc", "ggml_mul_mat_set_prec"  # Its name, and the one before.


class Unfit(EngineError):
    """A device cannot do what is asked. The text says why, as a clause."""


def device_of(tensor: Tensor) -> int:
    kind = llama.ggml_backend_buffer_get_type(tensor.buffer)
    return int(llama.ggml_backend_buft_get_device(kind))


class Operations(contextlib.ExitStack):
    """`operations.sqr(x)` adds `ggml_sqr` of x to the graph, which lasts until the next `begin`.

    Building a graph takes microseconds, and all of them share one buffer for their results.
    """

    def __init__(self, device: int) -> None:
        super().__init__()
        self.name = llama.ggml_backend_dev_name(device).decode(errors="replace")
        self._kind = llama.ggml_backend_dev_buffer_type(device)
        self._device = device
        registry = llama.ggml_backend_dev_backend_reg(device)
        self._names_freed_buffers = llama.ggml_backend_reg_name(registry) == b"Vulkan"
        self._backend = self._new_backend()
        self._room = 0
        self.callback(lambda: llama.ggml_backend_free(self._backend))
        self._allocator = llama.ggml_gallocr_new(self._kind)
        self.callback(llama.ggml_gallocr_free, self._allocator)
        self.context = self.enter_context(llama.arena())
        self._inputs: list[tuple[Tensor, NDArray[Any]]] = []

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        if name.startswith("_"):
            raise AttributeError(name)
        if not llama.has(f"ggml_{name}"):
            raise Unfit(f"this build of llama.cpp lacks ggml_{name}")
        function = getattr(llama, f"ggml_{name}")

        def add(*args: Tensor | float | None) -> Tensor:
            values = (arg.address if isinstance(arg, Tensor) else arg for arg in args)
            return at(function(self.context, *values))

        setattr(self, name, add)
        return add

    def renew(self) -> None:
        """Call it once a buffer that a graph has used is freed.

        A Vulkan backend still names that buffer, and Mesa 22 follows the name. The others are
        kept, since CUDA would make its cuBLAS handle and its pool of memory anew.
        """
        if self._names_freed_buffers:
            backend = self._new_backend()
            llama.ggml_backend_free(self._backend)
            self._backend = backend

    def _new_backend(self) -> int:
        backend: int = llama.ggml_backend_dev_init(self._device, None)
        if not backend:
            raise Unfit(f"{self.name} takes no second backend")
        return backend

    def begin(self) -> None:
        llama.ggml_reset(self.context)
        self._inputs = []

    def alias(self, tensor: Tensor, order: Sequence[int] = (0, 1, 2, 3)) -> Tensor:
        """Another graph's tensor as a leaf of ours, with its dimensions in this order."""
        leaf = new_tensor(self.context, tensor.type, *(tensor.ne[axis] for axis in order))
        leaf.nb[:] = [tensor.nb[axis] for axis in order]
        leaf.buffer = tensor.buffer
        leaf.data = tensor.data
        return leaf

    def given(self, kind: int, values: NDArray[Any]) -> Tensor:
        leaf = new_tensor(self.context, kind, *values.shape[::-1])
        llama.ggml_set_input(leaf.address)
        self._inputs.append((leaf, values))
        return leaf

    def floats(self, tensor: Tensor) -> Tensor:
        """As contiguous float32, which is a copy only if it takes one."""
        plain = tensor.type == F32 and llama.ggml_is_contiguous(tensor.address)
        return tensor if plain else at(llama.ggml_cast(self.context, tensor.address, F32))

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """`mul_mat` that adds in float32. The backend may still round the factors to half."""
        made = self.mul_mat(a, b)
        for name in _PRECISION_SETTERS:
            if llama.has(name):
                getattr(llama, name)(made.address, llama.GGML_PREC_F32)
                return made
        raise Unfit(f"this build of llama.cpp lacks {_PRECISION_SETTERS[0]}")

    def zeros(self, shapes: Mapping[str, Sequence[int]]) -> "Resident":
        return Resident(self, self._kind, shapes)

    def supports(self, node: Tensor) -> bool:
        return bool(llama.ggml_backend_supports_op(self._backend, node.address))

    def compute(self, *results: Tensor) -> None:
        """They can then be read, until the next graph."""
        graph = llama.ggml_new_graph_custom(self.context, _MOST_NODES, False)
        for result in results:
            llama.ggml_set_output(result.address)
            llama.ggml_set_output(result.storage().address)
            llama.ggml_build_forward_expand(graph, result.address)
        for index in range(llama.ggml_graph_n_nodes(graph)):
            node = at(llama.ggml_graph_node(graph, index))
            if not self.supports(node):
                raise Unfit(f"{self.name} lacks the operation {op_name(node.op)}")
        # Planned anew each time: the allocator takes graphs of equal length for the same.
        if not llama.ggml_gallocr_reserve(self._allocator, graph):
            raise Unfit(f"{self.name} has too little memory left")
        room = llama.ggml_gallocr_get_buffer_size(self._allocator, 0)
        if room != self._room:
            self._room = room
            self.renew()
        llama.ggml_gallocr_alloc_graph(self._allocator, graph)
        for leaf, values in self._inputs:
            fill(leaf, values)
        if llama.ggml_backend_graph_compute(self._backend, graph):
            raise Unfit(f"{self.name} failed to compute")


class Resident(contextlib.ExitStack):
    """Float32 tensors that stay on the device from one graph to the next."""

    def __init__(self, owner: Operations, kind: int, shapes: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        context = self.enter_context(llama.arena(len(shapes) * llama.ggml_tensor_overhead()))
        self.tensors = {name: new_tensor(context, F32, *shape) for name, shape in shapes.items()}
        self._buffer = llama.ggml_backend_alloc_ctx_tensors_from_buft(context, kind)
        if not self._buffer:
            self.close()
            raise Unfit(f"{owner.name} has too little memory left")
        self.callback(llama.ggml_backend_buffer_free, self._buffer)
        self.clear()

    def clear(self) -> None:
        llama.ggml_backend_buffer_clear(self._buffer, 0)

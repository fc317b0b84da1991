"""Single nodes of our own making, for the engine to compute while it is timed."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import blocks, library
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.operations import Operations, Unfit
from imatrix.engine.abi.tensor import Tensor, fill, new_tensor
from imatrix.ggml_types import I32

_MOST_NODES = 16


def encode(kind: int, values: NDArray[Any]) -> NDArray[np.uint8]:
    """With equal importances, since some types cannot do without any."""
    return blocks.encode(kind, values, np.ones(values.shape[-1], np.float32)).ravel()


class Bench(Operations):
    """Each of its tensors has memory of its own, which lasts until it is closed."""

    def __init__(self, device: int | None = None, threads: int = 1) -> None:
        """Without a device, it is on the CPU."""
        library.start()
        cpu = llama.ggml_backend_dev_by_type(llama.GGML_BACKEND_DEVICE_TYPE_CPU)
        super().__init__(device or cpu)
        if set_threads := self._extension("ggml_backend_set_n_threads"):
            set_threads(self._backend, threads)

    def allocate(self, buffer_type: int | None = None) -> None:
        """Gives memory to the tensors that have none yet."""
        kind = buffer_type or self._kind
        buffer = llama.ggml_backend_alloc_ctx_tensors_from_buft(self.context, kind)
        self.callback(llama.ggml_backend_buffer_free, buffer)

    def tensor(self, kind: int, shape: tuple[int, ...], buffer_type: int | None = None) -> Tensor:
        made = new_tensor(self.context, kind, *shape)
        self.allocate(buffer_type)
        if not made.data:
            raise Unfit(f"{self.name} has too little memory left")
        return made

    def holding(self, kind: int, values: NDArray[Any]) -> Tensor:
        made = self.tensor(kind, values.shape[::-1])
        fill(made, values.astype(np.int32) if kind == I32 else encode(kind, values))
        return made

    def node(self, operation: str, *args: Tensor | float | None) -> Tensor:
        made: Tensor = getattr(self, operation.removeprefix("ggml_"))(*args)
        self.allocate()
        return made

    def runner(self, node: Tensor) -> Callable[[], object]:
        graph = llama.ggml_new_graph_custom(self.context, _MOST_NODES, False)
        llama.ggml_build_forward_expand(graph, node.address)
        return functools.partial(llama.ggml_backend_graph_compute, self._backend, graph)

    def repacking_buffer_types(self) -> Iterator[int]:
        listing = self._extension("ggml_backend_dev_get_extra_bufts")
        if listing and (address := listing(self._device)):
            types = ctypes.cast(address, ctypes.POINTER(ctypes.c_void_p))
            yield from itertools.takewhile(bool, iter(types))  # A null ends them.

    def _extension(self, name: str) -> Any:
        return llama.extension(llama.ggml_backend_dev_backend_reg(self._device), name, f"{name}_t")

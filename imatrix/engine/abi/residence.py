"""Keeps one window of a mapped model's weights on a device.

llama.cpp runs an operation where its weight's buffer is. So every weight is made to point into the
device's memory: a window's to their real values, and the others, whose nodes are skipped, to any
bytes at all. The scheduler then sees a model that is wholly on the device, and sends nothing.
"""

import contextlib
from collections.abc import Container

from imatrix.engine.abi import paging
from imatrix.engine.abi.devices import Device
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import Tensor, at, op_name, sent
from imatrix.errors import EngineError


class Residence(contextlib.ExitStack):
    """No context may exist while weights move, since its graphs hold their old addresses."""

    def __init__(self, device: Device, names: Container[str]) -> None:
        super().__init__()
        self._device = device
        self._names = names
        self._homes: dict[int, int] = {}  # Where each tensor's values lie in the file's map.
        self._staying: set[int] = set()
        self._window = self.enter_context(contextlib.ExitStack())
        self._shared = 0

    def notice(self, node: Tensor) -> None:
        """Takes each node of the model's graph, before anything has moved."""
        for source in map(at, filter(None, node.src)):
            weight = source.storage()
            if weight.label in self._names and paging.is_mapped(weight):
                self._homes[weight.address] = weight.data
                # A table is mostly idle, and looking rows up is cheap on the host.
                supported = llama.ggml_backend_dev_supports_op(self._device.handle, node.address)
                if op_name(node.op) == "GET_ROWS" or not supported:
                    self._staying.add(weight.address)

    def hold(self, names: Container[str]) -> None:
        """Sends these weights to the device, in place of those that were there."""
        kind = self._device.buffer_handle
        moving = [at(address) for address in self._homes.keys() - self._staying]
        sizes = {t.address: llama.ggml_backend_buft_get_alloc_size(kind, t.address) for t in moving}
        if moving and not self._shared:
            self._shared = self._allocate(max(sizes.values()), self)
        for tensor in moving:
            _point(tensor, self._shared)
        self._window.close()
        held = sorted((t for t in moving if t.label in names), key=lambda t: -sizes[t.address])
        for tensor in held:
            if tensor is not held[0]:  # The largest has the shared buffer to itself.
                _point(tensor, self._allocate(sizes[tensor.address], self._window))
            span = self._homes[tensor.address], tensor.nbytes
            paging.prefetch([span])
            llama.ggml_backend_tensor_set(tensor.address, span[0], 0, span[1])
            sent["bytes"] += span[1]
            paging.release([span])

    def _allocate(self, size: int, owner: contextlib.ExitStack) -> int:
        buffer: int = llama.ggml_backend_buft_alloc_buffer(self._device.buffer_handle, size)
        if not buffer:
            raise EngineError(
                f"{self._device.name} has too little memory for a window of the model; "
                "raise --fit-target, or add --device none."
            )
        owner.callback(llama.ggml_backend_buffer_free, buffer)
        llama.ggml_backend_buffer_set_usage(buffer, llama.GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
        return buffer


def _point(tensor: Tensor, buffer: int) -> None:
    tensor.buffer = tensor.data = tensor.extra = None
    base = llama.ggml_backend_buffer_get_base(buffer)
    llama.ggml_backend_tensor_alloc(buffer, tensor.address, base)

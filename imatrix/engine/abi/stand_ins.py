"""Lets a device multiply by another encoding of a weight, which it is sent only once."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import Tensor, at, fill, new_tensor, sent, type_name
from imatrix.errors import EngineError
from imatrix.ggml_types import Q8_0


@dataclasses.dataclass
class _Slot:
    """A weight's room on the device, which its encodings take in turn."""

    buffer: int
    context: int
    content: Hashable = None
    whole: Tensor | None = None
    views: dict[Sequence[int], Tensor] = dataclasses.field(default_factory=dict)


class StandIns(contextlib.ExitStack):
    """Close it only when the contexts that have used it will compute nothing more."""

    def __init__(self) -> None:
        super().__init__()
        self._slots: dict[str, _Slot] = {}
        self._own: int | None = None

    def close(self) -> None:
        super().close()
        self._slots = {}

    def put_in(
        self,
        node: Tensor,
        name: str,
        layout: Sequence[int],
        content: Hashable,
        kind: int,
        read: Callable[[], NDArray[np.uint8]],
    ) -> None:
        """Before the engine computes `node`. `read` gives the rows, unless `content` is there.

        `layout` is the node's first row in the weight, and its three strides in rows.
        """
        own = node.source(0)
        slot = self._slots.get(name)
        if not slot or slot.content != content:
            data = read()
            slot = self._slots[name] = slot or self._slot(own, len(data))
            llama.ggml_reset(slot.context)
            slot.whole = new_tensor(slot.context, kind, own.ne[0], len(data))
            base = llama.ggml_backend_buffer_get_base(slot.buffer)
            llama.ggml_backend_tensor_alloc(slot.buffer, slot.whole.address, base)
            fill(slot.whole, data)
            sent["bytes"] += data.nbytes
            slot.content = content
            slot.views = {}
        assert slot.whole
        shape = (*own.shape, *layout)
        if shape not in slot.views:
            offset, *strides = (rows * slot.whole.nb[1] for rows in layout)
            view = llama.ggml_view_4d(
                slot.context, slot.whole.address, *own.shape, *strides, offset
            )
            llama.ggml_backend_view_init(view)
            slot.views[shape] = at(view)
        self._own = own.address
        node.src[0] = slot.views[shape].address
        device = llama.ggml_backend_buft_get_device(llama.ggml_backend_buffer_get_type(slot.buffer))
        if not llama.ggml_backend_dev_supports_op(device, node.address):
            self.take_out(node)
            raise EngineError(
                f"The GPU cannot multiply by {name} in {type_name(kind)}; add --device none."
            )

    def take_out(self, node: Tensor) -> None:
        """Once the engine has computed it."""
        node.src[0] = self._own

    def _slot(self, own: Tensor, rows: int) -> _Slot:
        context = self.enter_context(llama.arena())
        kind = llama.ggml_backend_buffer_get_type(own.buffer)
        largest = new_tensor(context, Q8_0, own.ne[0], rows)
        size = llama.ggml_backend_buft_get_alloc_size(kind, largest.address)
        buffer = llama.ggml_backend_buft_alloc_buffer(kind, size)
        if not buffer:
            raise EngineError(
                "The GPU has too little memory for a quantized copy of a window's weights; "
                "raise --fit-target, or add --device none."
            )
        self.callback(llama.ggml_backend_buffer_free, buffer)
        llama.ggml_backend_buffer_set_usage(buffer, llama.GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
        return _Slot(buffer, context)

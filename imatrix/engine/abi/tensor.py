"""ggml's tensor as Python sees it, and its elements by their byte strides."""

import collections
import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.library import llama
from imatrix.errors import EngineError
from imatrix.ggml_types import BF16, F16, F32, I32

INPUT = llama.GGML_TENSOR_FLAG_INPUT
OUTPUT = llama.GGML_TENSOR_FLAG_OUTPUT
COMPUTE = llama.GGML_TENSOR_FLAG_COMPUTE
_ELEMENTS = {F32: np.float32, F16: np.float16, I32: np.int32, BF16: np.uint16}

#: Under "bytes", what this process has read back from devices.
read_back: collections.Counter[str] = collections.Counter()
#: Under "bytes", the weights that this process has sent to a device's windows.
sent: collections.Counter[str] = collections.Counter()


class Tensor(ctypes.Structure):
    """`struct ggml_tensor`."""

    _fields_ = llama.ggml_tensor._fields_

    @property
    def address(self) -> int:
        return ctypes.addressof(self)

    @property
    def label(self) -> str:
        return str(self.name.decode(errors="replace"))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ne)

    @property
    def nbytes(self) -> int:
        """From the first byte to the last: more than the elements need, if there are gaps."""
        return int(llama.ggml_nbytes(self.address))

    @property
    def on_host(self) -> bool:
        return not self.buffer or bool(llama.ggml_backend_buffer_is_host(self.buffer))

    def source(self, index: int) -> "Tensor":
        return at(self.src[index])

    def storage(self) -> "Tensor":
        """The tensor that owns this one's memory."""
        return at(self.view_src) if self.view_src else self


at = Tensor.from_address


@functools.cache
def op_name(op: int) -> str:
    """By name, since the numbers change between releases."""
    return str(llama.ggml_op_name(op).decode())


@functools.cache
def type_name(kind: int) -> str:
    return str(llama.ggml_type_name(kind).decode().upper())


def memory(tensor: Tensor) -> NDArray[np.uint8]:
    """A tensor's bytes: in place if they are the host's, else a copy of exactly their size.

    What is read in place is reused by the engine as soon as the callback returns.
    """
    if not tensor.data:
        raise EngineError(f"tensor {tensor.label} has no data")
    size = tensor.nbytes
    if tensor.on_host:
        return np.asarray((ctypes.c_uint8 * size).from_address(tensor.data))
    copy = np.empty(size, np.uint8)
    llama.ggml_backend_tensor_get(tensor.address, copy.ctypes.data, 0, size)
    read_back["bytes"] += size
    return copy


def fill(tensor: Tensor, data: NDArray[Any]) -> None:
    data = np.ascontiguousarray(data)
    llama.ggml_backend_tensor_set(tensor.address, data.ctypes.data, 0, data.nbytes)


def elements(tensor: Tensor) -> NDArray[Any]:
    """The elements, indexed [i3, i2, i1, i0]. NumPy checks that the strides stay in the bytes."""
    if tensor.type not in _ELEMENTS:
        raise EngineError(
            f"cannot read {tensor.label}: its type is {type_name(tensor.type)}, "
            "and only F32, F16 and BF16 activations are supported"
        )
    # nb, never ne[0] * 4: a view's rows have gaps, and a permuted tensor's are out of order.
    return np.ndarray(
        tensor.ne[::-1], _ELEMENTS[tensor.type], memory(tensor), strides=tensor.nb[::-1]
    )


def rows(tensor: Tensor) -> NDArray[np.float32]:
    """Every row as aligned float32 with adjacent columns; a copy only if it takes one."""
    values = elements(tensor).reshape(-1, tensor.ne[0])
    if tensor.type == BF16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if values.dtype == np.float32 and values.flags.aligned and values.strides[1] == 4:
        return values
    return np.array(values, np.float32, order="C")


def new_tensor(context: int, kind: int, *shape: int) -> Tensor:
    ones = [1] * (4 - len(shape))
    return at(llama.ggml_new_tensor_4d(context, kind, *shape, *ones))

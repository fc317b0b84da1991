"""ggml's tensor as Python sees it, and its elements by their byte strides."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.library import function
from imatrix.errors import EngineError
from imatrix.ggml_types import BF16, F16, F32, I32

INPUT, OUTPUT, COMPUTE = 1, 2, 16  # ggml_tensor_flag
_ELEMENTS = {F32: np.float32, F16: np.float16, I32: np.int32, BF16: np.uint16}


class Tensor(ctypes.Structure):
    """`struct ggml_tensor`, which the binding does not describe. See `prove_layout`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
        ("extra", c_void_p),
        ("padding", ctypes.c_char * 8),
    )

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
        return int(_nbytes(self.address))

    @property
    def on_host(self) -> bool:
        return not self.buffer or bool(_is_host(self.buffer))

    def source(self, index: int) -> "Tensor":
        return at(self.src[index])

    def storage(self) -> "Tensor":
        """The tensor that owns this one's memory."""
        return at(self.view_src) if self.view_src else self


at = Tensor.from_address


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_nbytes = function("ggml_nbytes", c_size_t, c_void_p)
_is_host = function("ggml_backend_buffer_is_host", c_bool, c_void_p)
_get = function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_set = function("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)


@functools.cache
def op_name(op: int) -> str:
    """By name, since the numbers change between releases."""
    return str(function("ggml_op_name", c_char_p, c_int)(op).decode())


@functools.cache
def type_name(kind: int) -> str:
    return str(function("ggml_type_name", c_char_p, c_int)(kind).decode().upper())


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
    _get(tensor.address, copy.ctypes.data, 0, size)
    return copy


def fill(tensor: Tensor, data: NDArray[Any]) -> None:
    _set(tensor.address, np.ascontiguousarray(data).ctypes.data, 0, data.nbytes)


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


@contextlib.contextmanager
def arena() -> Iterator[int]:
    """A ggml context for a few tensors of our own, without their data."""
    context = function("ggml_init", c_void_p, _InitParams)(_InitParams(1 << 20, None, True))
    try:
        yield context
    finally:
        function("ggml_free", None, c_void_p)(context)


def new_tensor(context: int, kind: int, *shape: int) -> Tensor:
    create = function("ggml_new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
    return at(create(context, kind, *(*shape, 1, 1, 1)[:4]))


def prove_layout(mirror: type[ctypes.Structure] = Tensor) -> None:
    """Refuses an engine whose tensors, as ggml itself makes them, are not what we mirror."""
    view_2d = function(
        "ggml_view_2d", c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_size_t, c_size_t
    )
    with arena() as context:
        weight = new_tensor(context, F16, 5, 3).address
        whole = new_tensor(context, F32, 7, 6, 3, 2).address
        part = view_2d(context, whole, 5, 4, 28, 8)
        product = function("ggml_mul_mat", c_void_p, *[c_void_p] * 3)(context, weight, part)
        function("ggml_set_name", c_void_p, c_void_p, c_char_p)(product, b"product")
        function("ggml_set_output", None, c_void_p)(product)
        w, x, view, y = (mirror.from_address(address) for address in (weight, whole, part, product))
        name_at = function("ggml_get_name", c_void_p, c_void_p)(product)
        overhead = function("ggml_tensor_overhead", c_size_t)()
        # Only numbers are compared: a pointer from a wrong mirror must never be followed.
        fields = {
            "size": overhead - ctypes.sizeof(mirror) == 32,  # The rest is a ggml_object.
            "type": (w.type, x.type) == (F16, F32),
            "ne": x.ne[:] == [7, 6, 3, 2],
            "nb": x.nb[:] == [4, 28, 168, 504],
            "flags": (x.flags, y.flags) == (0, OUTPUT),
            "src": y.src[:3] == [weight, part, None],
            "view_src": (view.view_src, view.view_offs) == (whole, 8),
            "name": y.name == b"product" and name_at - product == mirror.name.offset,
            "op": x.op == 0 and 0 < y.op < 64 and op_name(y.op) == "MUL_MAT",
        }
    if wrong := [name for name, right in fields.items() if not right]:
        raise EngineError(
            f"this llama.cpp lays its tensors out differently ({', '.join(wrong)}); "
            "install the version of llama-cpp-python that imatrix asks for"
        )

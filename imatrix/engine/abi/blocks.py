"""Rows of floats to one of ggml's types and back, by ggml's own code. Safe from many threads."""

import contextlib
import ctypes
import functools
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.library import function
from imatrix.errors import EngineError
from imatrix.ggml_types import BF16, F16, F32

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_quantize = function(
    "ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
)
_validate = function("ggml_validate_row_data", c_bool, c_int, c_void_p, c_size_t)
_row_size = function("ggml_row_size", c_size_t, c_int, c_int64)
_ToFloat = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("quantized", c_bool),
        ("to_float", c_void_p),
    )


class TypeTraits(NamedTuple):
    """`block_size` values take `block_bytes`, and the function at `to_float` decodes them."""

    block_size: int
    block_bytes: int
    to_float: int | None  # None for floats themselves.

    def decode(self, address: int, values: Floats) -> None:
        """Fills `values` from the blocks at `address`."""
        if self.to_float:
            _ToFloat(self.to_float)(address, values.ctypes.data, values.size)
        else:
            ctypes.memmove(values.ctypes.data, address, values.nbytes)


@functools.cache
def type_traits(kind: int) -> TypeTraits | None:
    """None for a type that ggml cannot decode."""
    traits = _Traits.from_address(function("ggml_get_type_traits", c_void_p, c_int)(kind))
    to_float = traits.to_float
    if vectorized := {F16: "ggml_cpu_fp16_to_fp32", BF16: "ggml_cpu_bf16_to_fp32"}.get(kind):
        with contextlib.suppress(EngineError):  # The CPU backend is a plug-in in this build.
            to_float = ctypes.cast(function(vectorized, None), c_void_p).value
    decodable = to_float or kind == F32
    return TypeTraits(traits.block_size, traits.block_bytes, to_float) if decodable else None


def to_bf16(values: Floats) -> NDArray[np.uint16]:
    values, rounded = np.ascontiguousarray(values), np.empty(values.shape, np.uint16)
    convert = function("ggml_fp32_to_bf16_row", None, c_void_p, c_void_p, c_int64)
    convert(values.ctypes.data, rounded.ctypes.data, values.size)
    return rounded


def encode(kind: int, values: NDArray[Any], importance: Floats | None) -> Bytes:
    """The bytes of these rows, without any check of their values."""
    values = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    rows, columns = values.shape
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
    assert weights is None or weights.shape == (columns,)
    # Zeros, since some encoders leave a part of an empty block as they find it.
    data = np.zeros((rows, _row_size(kind, columns)), np.uint8)
    address = None if weights is None else weights.ctypes.data
    _quantize(kind, values.ctypes.data, data.ctypes.data, 0, rows, columns, address)
    return data


def is_finite(kind: int, data: Bytes) -> bool:
    """The check that llama-quantize makes of all that it reads and writes."""
    return bool(_validate(kind, data.ctypes.data, data.nbytes))


class Blocks:
    """One type, by its ggml number: `size` values take `nbytes`. Arrays hold whole rows."""

    def __init__(self, kind: int) -> None:
        traits = type_traits(kind)
        assert traits
        self.kind, self.size, self.nbytes = kind, traits.block_size, traits.block_bytes
        self._traits = traits

    def encode(self, values: Floats, importance: Floats | None) -> Bytes:
        """Raises FloatingPointError where the type cannot hold the values."""
        assert values.shape[1] % self.size == 0
        if not np.isfinite(values).all():  # Some encoders would abort.
            raise FloatingPointError("a value is not finite")
        data = encode(self.kind, values, importance)
        if not is_finite(self.kind, data):
            raise FloatingPointError("a value is too large for the type")
        return data

    def decode(self, data: Bytes) -> Floats:
        data = np.ascontiguousarray(data)
        if not self._traits.to_float:
            return data.view(np.float32)
        values = np.empty((len(data), data.shape[1] // self.nbytes * self.size), np.float32)
        self._traits.decode(data.ctypes.data, values)
        return values

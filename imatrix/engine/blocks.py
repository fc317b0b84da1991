"""Rows of floats to one of ggml's types and back, by ggml's own code. Safe from many threads."""

from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine import matmul
from imatrix.engine.library import function

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_quantize = function(
    "ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
)
_validate = function("ggml_validate_row_data", c_bool, c_int, c_void_p, c_size_t)
_row_size = function("ggml_row_size", c_size_t, c_int, c_int64)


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
        code = matmul.encoding(kind)
        assert code
        self.kind, self.size, self.nbytes = kind, code.unit, code.unit_bytes
        self._widen = matmul.Widen(code.widen) if code.widen else None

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
        if not self._widen:
            return data.view(np.float32)
        values = np.empty((len(data), data.shape[1] // self.nbytes * self.size), np.float32)
        self._widen(data.ctypes.data, values.ctypes.data, values.size)
        return values

"""Rows of floats to one of ggml's types and back, by ggml's own code. Safe from many threads."""

import ctypes
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p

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
_Widen = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)


def is_finite(kind: int, data: Bytes) -> bool:
    """The check that llama-quantize makes of all that it reads and writes."""
    return bool(_validate(kind, data.ctypes.data, data.nbytes))


class Blocks:
    """One type, by its ggml number: `size` values take `nbytes`. Arrays hold whole rows."""

    def __init__(self, kind: int) -> None:
        code = matmul.encoding(kind)
        assert code
        self.kind, self.size, self.nbytes = kind, code.unit, code.unit_bytes
        self._widen = _Widen(code.widen) if code.widen else None

    def encode(self, values: Floats, importance: Floats | None) -> Bytes:
        """Raises FloatingPointError where the type cannot hold the values."""
        values = np.ascontiguousarray(values, np.float32)
        rows, columns = values.shape
        weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
        assert columns % self.size == 0 and (weights is None or weights.shape == (columns,))
        if not np.isfinite(values).all():  # Some encoders would abort.
            raise FloatingPointError("a value is not finite")
        # Zeros, since some encoders leave a part of an empty block as they find it.
        data = np.zeros((rows, columns // self.size * self.nbytes), np.uint8)
        address = None if weights is None else weights.ctypes.data
        _quantize(self.kind, values.ctypes.data, data.ctypes.data, 0, rows, columns, address)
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

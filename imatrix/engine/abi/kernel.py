"""The signatures of our own C functions, which are in compute/kernel.c."""

import ctypes
from ctypes import c_int64, c_void_p
from pathlib import Path

Kernel = ctypes.CDLL


def bind(path: Path) -> Kernel:
    kernel = ctypes.CDLL(str(path))
    rows = (c_void_p, c_int64, c_void_p)
    weight = (c_void_p, c_int64, c_int64, c_int64, c_void_p, c_int64, c_int64)
    kernel.multiply.argtypes = (*weight, *rows, *rows, c_int64, c_void_p)
    kernel.accumulate.argtypes = (*rows, c_int64, c_int64, c_void_p, c_void_p)
    kernel.multiply.restype = kernel.accumulate.restype = None
    kernel.scratch_bytes.restype = c_int64
    if hasattr(kernel, "attend"):
        keys = (c_void_p, c_int64, c_int64)
        queries = (*keys, c_int64, c_int64, c_int64)
        how = (c_void_p, c_void_p, ctypes.c_float)
        kernel.attend.argtypes = [*queries, *keys, *keys, *how, *keys, c_void_p]
        kernel.attend.restype = None
        kernel.attention_bytes.argtypes, kernel.attention_bytes.restype = [c_int64] * 3, c_int64
    return kernel

"""The structures and signatures of our own C functions, which are in compute/kernel_source."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path

Kernel = ctypes.CDLL

_ROWS = c_void_p, c_int64  # An address and a stride.
_KEYS = *_ROWS, c_int64


class Weight(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("stride", "features", "length", "unit", "unit_bytes")),
        ("widen", c_void_p),
    )


class Routes(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("offsets", "bounds", "inputs", "outputs")),
        ("matrices", c_int64),
    )


class Field(ctypes.Structure):
    _fields_ = (
        ("places", c_void_p),
        *((name, c_int64) for name in ("bits", "unit", "flip", "zero")),
    )


class Grid(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("size", "group", "nbytes", "is_even", "sign")),
        ("levels", c_void_p),
        *((name, Field) for name in ("codes", "scales", "mins")),
    )


class Feedback(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in ("order", "gains", "costs"))


class Product(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weight", "x", "inputs", "y")),
        *((name, c_int64) for name in ("features", "length", "tokens")),
    )


#: Each of mirror.h's functions for a type and an order.
Way = ctypes.CFUNCTYPE(None, ctypes.POINTER(Product), c_int64, c_int64, c_void_p)

_PRODUCT = ctypes.POINTER(Weight), ctypes.POINTER(Routes)
# Each function's result and arguments. An arithmetic has only those that it needs.
_SIGNATURES = {
    "scratch_bytes": (c_int64,),
    "encode_k": (c_int64, c_int, c_int, c_int64, c_int64, c_int64, *[c_void_p] * 4),
    "multiply": (None, *_PRODUCT, c_int64, c_int64, *_ROWS, *_ROWS, c_int, c_void_p),
    "transposed": (None, *_KEYS, c_void_p, c_int64),
    "narrow_bytes": (c_int64, c_int64),
    "narrow": (None, *_ROWS, c_int64, c_int64, c_void_p),
    "largest_error": (c_float, *_PRODUCT, c_void_p, *_ROWS, *_ROWS, c_void_p),
    "accumulate": (None, *_ROWS, c_void_p, c_int64, c_int64, c_void_p, c_void_p),
    "round_blocks": (
        *(None, ctypes.POINTER(Grid), ctypes.POINTER(Feedback)),
        *(c_int64, c_void_p, c_int64, *[c_void_p] * 3),
    ),
    "input_bytes": (c_int64, c_int64, c_int64),
    "panel_bytes": (c_int64, c_int64),
    "normalizers": (None, c_void_p, c_int64, c_int64, c_void_p, c_void_p),
    "attention_bytes": (c_int64, c_int64, c_int64, c_int64),
    "attend": (
        *(None, *_KEYS, c_int64, c_int64, c_int64, *_KEYS, *_KEYS),
        *(c_void_p, c_void_p, c_float, *_KEYS, c_void_p),
    ),
}


def bind(path: Path) -> Kernel:
    kernel = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        if function := getattr(kernel, name, None):
            function.restype, function.argtypes = result, arguments
    return kernel

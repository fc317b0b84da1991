"""The structures and signatures of our own C functions, which are in compute/kernel_source."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

Kernel = ctypes.CDLL


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Weight(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "data")
        + _fields(c_int64, "stride features length unit unit_bytes")
        + _fields(c_void_p, "widen")
    )


class Routes(ctypes.Structure):
    _fields_ = _fields(c_void_p, "offsets bounds inputs outputs") + _fields(c_int64, "matrices")


class Attention(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "q k v y spans pending widen")
        + _fields(c_int64, "heads queries keys length width")
        + _fields(c_int64, "q_head q_stride k_stride v_stride y_head y_stride")
        + _fields(c_float, "scale")
    )


class Field(ctypes.Structure):
    _fields_ = _fields(c_void_p, "places") + _fields(c_int64, "bits unit flip zero")


class Grid(ctypes.Structure):
    _fields_ = (
        _fields(c_int64, "size group nbytes is_even sign")
        + _fields(c_void_p, "levels")
        + _fields(Field, "codes scales mins")
    )


class Codebook(ctypes.Structure):
    _fields_ = (
        _fields(c_int64, "size group nbytes span level_count bundle_count")
        + _fields(c_void_p, "levels magnitudes bundles")
        + _fields(Field, "words signs scales")
        + _fields(c_float, "usual grain")
    )


class Feedback(ctypes.Structure):
    _fields_ = _fields(c_void_p, "order gains costs")


class Product(ctypes.Structure):
    _fields_ = _fields(c_void_p, "weight x inputs y") + _fields(c_int64, "features length tokens")


class Walk(ctypes.Structure):
    _fields_ = _fields(c_int64, "index count flags_at compute skipped") + _fields(
        c_void_p, "wanted call"
    )


def address_of(thing: Any) -> int:
    """Of a structure, or of a function's code."""
    if isinstance(thing, ctypes.Structure):
        return ctypes.addressof(thing)
    return ctypes.cast(thing, c_void_p).value or 0


#: Each of mirror.h's functions for a type and an order.
Way = ctypes.CFUNCTYPE(None, ctypes.POINTER(Product), c_int64, c_int64, c_void_p)

_TYPES = {"int": c_int, "i64": c_int64, "ptr": c_void_p} | {
    structure.__name__: ctypes.POINTER(structure)
    for structure in (Weight, Routes, Attention, Grid, Codebook, Feedback)
}
# Each function's result and arguments. An arithmetic has only those that it needs.
_SIGNATURES = {
    "scratch_bytes": (c_int64, ""),
    "encode_k": (c_int64, "int int int i64 i64 i64 ptr ptr ptr ptr"),
    "multiply": (None, "Weight Routes i64 i64 ptr i64 ptr i64 int ptr"),
    "panels_bytes": (c_int64, "i64 i64"),
    "pack_strip": (None, "ptr ptr ptr i64 i64 i64 ptr"),
    "add_strip": (None, "ptr ptr i64 i64 i64 i64 ptr"),
    "narrow_bytes": (c_int64, "i64"),
    "narrow": (None, "ptr i64 i64 i64 ptr"),
    "largest_error": (c_float, "Weight Routes ptr ptr i64 ptr i64 ptr"),
    "accumulate": (None, "ptr i64 ptr i64 i64 ptr ptr"),
    "round_blocks": (None, "Grid Feedback i64 ptr i64 ptr ptr ptr"),
    "encode_words": (None, "Codebook Feedback i64 ptr ptr"),
    "input_bytes": (c_int64, "i64 i64"),
    "panel_bytes": (c_int64, "i64"),
    "normalizers": (None, "ptr i64 i64 ptr ptr"),
    "attention_bytes": (c_int64, "i64 i64 i64"),
    "attend": (None, "Attention ptr"),
}


def bind(path: Path) -> Kernel:
    kernel = ctypes.CDLL(str(path))
    for name, (result, arguments) in _SIGNATURES.items():
        if function := getattr(kernel, name, None):
            function.restype = result
            function.argtypes = [_TYPES[word] for word in arguments.split()]
    return kernel

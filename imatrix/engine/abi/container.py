"""GGUF headers by ggml's own code: a model's, and those that llama-quantize would write."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from ctypes import Structure, c_bool, c_char_p, c_int64, c_size_t, c_void_p
from ctypes import c_int32 as i32
from ctypes import c_uint16 as u16
from ctypes import c_uint32 as u32
from pathlib import Path
from typing import Any

import numpy as np

from imatrix.engine.abi import log, tensor
from imatrix.engine.abi.library import function
from imatrix.errors import ModelError

Listing = Sequence[tuple[str, int, Sequence[int]]]  # Each tensor's name, ggml type and shape.

_QUANTIZATION_VERSION = 2  # GGML_QNT_VERSION
_ALIGNMENT = 32
_SPLIT = ("split.no", "split.count", "split.tensors.count")
_SETTERS = {u16: "u16", u32: "u32", i32: "i32", c_char_p: "str"}


class _Params(Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


_free = function("gguf_free", None, c_void_p)


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[int]:
    """ggml's own reading of a file's header."""
    read = function("gguf_init_from_file", c_void_p, c_char_p, _Params)
    if not (context := read(os.fsencode(path), _Params(no_alloc=True))):
        raise ModelError(f"llama.cpp cannot read {path}: {log.last_errors()}")
    try:
        yield context
    finally:
        _free(context)


def tensor_sizes(path: str) -> Iterator[tuple[str, int]]:
    name = function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
    nbytes = function("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
    with opened(path) as header:
        for index in range(function("gguf_get_n_tensors", c_int64, c_void_p)(header)):
            yield name(header, index).decode(errors="replace"), nbytes(header, index)


def headers(
    model: Path, file_type: int, parts: Sequence[Listing], keys: Mapping[str, bytes | int]
) -> list[bytes]:
    """For each part, all that precedes its tensors. The first has `model`'s keys and `keys`."""
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(opened(model))
        contexts = [function("gguf_init_empty", c_void_p)() for _ in parts]
        for context in contexts:
            stack.callback(_free, context)
        first = contexts[0]
        function("gguf_set_kv", None, c_void_p, c_void_p)(first, source)
        if function("gguf_get_alignment", c_size_t, c_void_p)(source) != _ALIGNMENT:
            _put(first, "general.alignment", u32(_ALIGNMENT))
        _put(first, "general.quantization_version", u32(_QUANTIZATION_VERSION))
        _put(first, "general.file_type", u32(file_type))
        for key in _SPLIT:
            function("gguf_remove_key", c_int64, c_void_p, c_char_p)(first, key.encode())
        for key, value in keys.items():
            _put(first, key, c_char_p(value) if isinstance(value, bytes) else u32(value))
        for index, context in enumerate(contexts if len(parts) > 1 else ()):
            numbers = u16(index), u16(len(parts)), i32(sum(map(len, parts)))
            for key, number in zip(_SPLIT, numbers, strict=True):
                _put(context, key, number)
        return [_finished(*pair) for pair in zip(contexts, parts, strict=True)]


def _put(context: int, key: str, value: Any) -> None:
    name = f"gguf_set_val_{_SETTERS[type(value)]}"
    function(name, None, c_void_p, c_char_p, type(value))(context, key.encode(), value)


def _finished(context: int, listing: Listing) -> bytes:
    for name, kind, shape in listing:
        with tensor.arena() as arena:
            described = tensor.new_tensor(arena, kind, *shape)
            described.name = name.encode()
            function("gguf_add_tensor", None, c_void_p, c_void_p)(context, described.address)
    data = np.empty(function("gguf_get_meta_size", c_size_t, c_void_p)(context), np.uint8)
    function("gguf_get_meta_data", None, c_void_p, c_void_p)(context, data.ctypes.data)
    return data.tobytes()

"""GGUF headers by ggml's own code: a model's, and those that llama-quantize would write."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from imatrix.engine.abi import log, tensor
from imatrix.engine.abi.library import llama
from imatrix.errors import ModelError

# A key's new value. A list has the indices of the items that stay of the key's array, and a
# tuple is a new array.
Value = bytes | float | list[int] | tuple[str, ...] | tuple[int, ...]
# A part's keys and values, and each of its tensors' name, ggml type and shape.
Listing = tuple[Sequence[tuple[str, Value]], Sequence[tuple[str, int, Sequence[int]]]]

_SPLIT = {"split.no": "u16", "split.count": "u16", "split.tensors.count": "i32"}
_KINDS = {bytes: "str", int: "u32", float: "f32", bool: "bool"}


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[int]:
    """ggml's own reading of a file's header."""
    params = llama.gguf_init_params(no_alloc=True)
    if not (context := llama.gguf_init_from_file(os.fsencode(path), params)):
        raise ModelError(f"llama.cpp cannot read {path}: {log.last_errors()}")
    try:
        yield context
    finally:
        llama.gguf_free(context)


def headers(model: Path, file_type: int, parts: Sequence[Listing]) -> list[bytes]:
    """For each part, all that precedes its tensors. The first begins with `model`'s keys."""
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(opened(model))
        contexts = [llama.gguf_init_empty() for _ in parts]
        for context in contexts:
            stack.callback(llama.gguf_free, context)
        first = contexts[0]
        llama.gguf_set_kv(first, source)
        if llama.gguf_get_alignment(source) != llama.GGUF_DEFAULT_ALIGNMENT:
            _put(first, "general.alignment", llama.GGUF_DEFAULT_ALIGNMENT)
        _put(first, "general.quantization_version", llama.GGML_QNT_VERSION)
        _put(first, "general.file_type", file_type)
        for key in _SPLIT:
            llama.gguf_remove_key(first, key.encode())
        return [_finished(*pair) for pair in zip(contexts, parts, strict=True)]


def _put(context: int, key: str, value: bytes | float) -> None:
    """A key that is there already moves to the end."""
    kind = _SPLIT.get(key) or _KINDS[type(value)]
    getattr(llama, f"gguf_set_val_{kind}")(context, key.encode(), value)


def _put_array(context: int, key: str, items: tuple[str, ...] | tuple[int, ...]) -> None:
    if isinstance(items[0], str):
        texts = (ctypes.c_char_p * len(items))(*(str(item).encode() for item in items))
        llama.gguf_set_arr_str(context, key.encode(), texts, len(items))
    else:
        data = np.array(items, np.int32).tobytes()
        llama.gguf_set_arr_data(context, key.encode(), llama.GGUF_TYPE_INT32, data, len(items))


def _shorten(context: int, key: str, kept: list[int]) -> None:
    """Leaves only these items of an array of numbers."""
    index = llama.gguf_find_key(context, key.encode())
    kind = llama.gguf_get_arr_type(context, index)
    name = llama.gguf_type_name(kind)  # Such as i32.
    bits = b"8" if name == b"bool" else name[1:]
    if not bits.isdigit():
        raise ModelError(f"The model's {key} holds no numbers; convert the model again.")
    size = int(bits) // 8
    start = llama.gguf_get_arr_data(context, index)
    data = b"".join(ctypes.string_at(start + item * size, size) for item in kept)
    llama.gguf_set_arr_data(context, key.encode(), kind, data, len(kept))


def _finished(context: int, listing: Listing) -> bytes:
    keys, tensors = listing
    for key, value in keys:
        if isinstance(value, list):
            _shorten(context, key, value)
        elif isinstance(value, tuple):
            _put_array(context, key, value)
        else:
            _put(context, key, value)
    for name, kind, shape in tensors:
        with llama.arena() as arena:
            described = tensor.new_tensor(arena, kind, *shape)
            described.name = name.encode()
            llama.gguf_add_tensor(context, described.address)
    data = np.empty(llama.gguf_get_meta_size(context), np.uint8)
    llama.gguf_get_meta_data(context, data.ctypes.data)
    return data.tobytes()

"""GGUF headers by ggml's own code: a model's, and those that llama-quantize would write."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from imatrix.engine.abi import log, tensor
from imatrix.engine.abi.library import llama
from imatrix.errors import ModelError

Listing = Sequence[tuple[str, int, Sequence[int]]]  # Each tensor's name, ggml type and shape.

_SPLIT = (("split.no", "u16"), ("split.count", "u16"), ("split.tensors.count", "i32"))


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


def tensor_sizes(path: str) -> Iterator[tuple[str, int]]:
    with opened(path) as header:
        for index in range(llama.gguf_get_n_tensors(header)):
            name = llama.gguf_get_tensor_name(header, index).decode(errors="replace")
            yield name, llama.gguf_get_tensor_size(header, index)


def headers(
    model: Path, file_type: int, parts: Sequence[Listing], keys: Mapping[str, bytes | int]
) -> list[bytes]:
    """For each part, all that precedes its tensors. The first has `model`'s keys and `keys`."""
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(opened(model))
        contexts = [llama.gguf_init_empty() for _ in parts]
        for context in contexts:
            stack.callback(llama.gguf_free, context)
        first = contexts[0]
        llama.gguf_set_kv(first, source)
        if llama.gguf_get_alignment(source) != llama.GGUF_DEFAULT_ALIGNMENT:
            _put(first, "general.alignment", "u32", llama.GGUF_DEFAULT_ALIGNMENT)
        _put(first, "general.quantization_version", "u32", llama.GGML_QNT_VERSION)
        _put(first, "general.file_type", "u32", file_type)
        for key, _ in _SPLIT:
            llama.gguf_remove_key(first, key.encode())
        for key, value in keys.items():
            _put(first, key, "str" if isinstance(value, bytes) else "u32", value)
        for index, context in enumerate(contexts if len(parts) > 1 else ()):
            numbers = index, len(parts), sum(map(len, parts))
            for (key, kind), number in zip(_SPLIT, numbers, strict=True):
                _put(context, key, kind, number)
        return [_finished(*pair) for pair in zip(contexts, parts, strict=True)]


def _put(context: int, key: str, kind: str, value: bytes | int) -> None:
    getattr(llama, f"gguf_set_val_{kind}")(context, key.encode(), value)


def _finished(context: int, listing: Listing) -> bytes:
    for name, kind, shape in listing:
        with tensor.arena() as arena:
            described = tensor.new_tensor(arena, kind, *shape)
            described.name = name.encode()
            llama.gguf_add_tensor(context, described.address)
    data = np.empty(llama.gguf_get_meta_size(context), np.uint8)
    llama.gguf_get_meta_data(context, data.ctypes.data)
    return data.tobytes()

"""llama.cpp's shared libraries."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import llama_cpp.llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from imatrix.engine.abi import log
from imatrix.errors import EngineError

llama: Any = llama_cpp.llama_cpp  # Its annotations name ctypes types, not the values passed.
_log_callback = llama.llama_log_callback(log.receive)


@functools.cache
def _library(name: str) -> ctypes.CDLL | None:
    try:
        library: ctypes.CDLL = load_shared_library(name, Path(llama._base_path))
    except FileNotFoundError:
        return None
    return library


def function(name: str, restype: Any, *argtypes: Any) -> Any:
    """A C function of ggml or llama.cpp, whether or not the binding declares it."""
    # llama first: it answers for the libraries that it links to, except on Windows. Opening
    # those by name would elsewhere load second copies, with tables that nobody has filled.
    for library in map(_library, ("llama", "ggml", "ggml-base", "ggml-cpu")):
        if library and hasattr(library, name):
            return ctypes.CFUNCTYPE(restype, *argtypes)((name, library))
    raise EngineError(f"this build of llama.cpp lacks {name}; reinstall llama-cpp-python")


@functools.cache
def start() -> None:
    llama.llama_log_set(_log_callback, None)
    llama.llama_backend_init()


def identity() -> tuple[bytes, bytes]:
    """Differs between builds that may differ in speed."""
    return function("ggml_commit", ctypes.c_char_p)(), llama.llama_print_system_info()


def metadata(model: Any, key: str) -> str:
    """A scalar of a loaded model's header as text; empty if there is none."""
    length = llama.llama_model_meta_val_str(model, key.encode(), None, 0)
    text = ctypes.create_string_buffer(max(length, 0) + 1)
    llama.llama_model_meta_val_str(model, key.encode(), text, len(text))
    return text.value.decode(errors="replace")

"""llama.cpp's shared libraries, and its log."""

import collections
import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llama_cpp.llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from imatrix.errors import EngineError

llama: Any = llama_cpp.llama_cpp  # Its annotations name ctypes types, not the values passed.

_ERROR, _CONTINUED = 4, 5  # ggml_log_level
_level = 0
_errors: collections.deque[str] = collections.deque(maxlen=8)
_listeners: list[Callable[[str], None]] = []
_verbose = bool(os.environ.get("IMATRIX_VERBOSE"))


def folder() -> Path:
    return Path(llama._base_path)


@functools.cache
def _library(name: str) -> ctypes.CDLL | None:
    try:
        library: ctypes.CDLL = load_shared_library(name, folder())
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


def _log(level: int, raw: bytes, _: object) -> None:
    global _level
    _level = _level if level == _CONTINUED else level
    text = raw.decode(errors="replace")
    if _level == _ERROR and text.strip():
        _errors.append(text.strip())
    # Errors go out too, since they are all that explains an abort that follows.
    if _verbose or _level == _ERROR:
        print(text, end="", file=sys.stderr, flush=True)
    for listener in _listeners:
        listener(text)


_log_callback = llama.llama_log_callback(_log)


@functools.cache
def start() -> None:
    llama.llama_log_set(_log_callback, None)
    llama.llama_backend_init()


def last_errors() -> str:
    """What llama.cpp has logged as errors since this was last asked."""
    text = "; ".join(dict.fromkeys(_errors))
    _errors.clear()
    return text or "llama.cpp gave no reason"


@contextlib.contextmanager
def listening(callback: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(callback)
    try:
        yield
    finally:
        _listeners.remove(callback)

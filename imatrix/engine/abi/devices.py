"""The devices that ggml can compute on."""

import os
import socket
from collections.abc import Iterable
from ctypes import CFUNCTYPE, Structure, byref, c_bool, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from imatrix.engine.abi import library
from imatrix.errors import EngineError, OptionError

CPU, GPU, INTEGRATED = 0, 1, 2  # enum ggml_backend_dev_type
_CONNECT_SECONDS = 10


class _Properties(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("kind", c_int),
        ("identity", c_char_p),
        ("capabilities", c_bool * 32),  # ggml has five; the rest is room for more.
    )


@dataclass(frozen=True)
class Device:
    handle: int
    name: str
    description: str
    backend: str
    kind: int
    identity: str  # Equal for one card seen through two backends; empty if unknown.
    free: int
    buffer: str
    buffer_handle: int

    def __str__(self) -> str:
        return f"{self.name} ({self.description}, {self.free / 2**30:.1f} GiB free)"


def _ask(name: str, restype: Any, handle: int) -> Any:
    return library.function(f"ggml_backend_{name}", restype, c_void_p)(handle)


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _describe(handle: int) -> Device:
    found = _Properties()
    library.function("ggml_backend_dev_get_props", None, c_void_p, c_void_p)(handle, byref(found))
    buffer = _ask("dev_buffer_type", c_void_p, handle)
    return Device(
        handle=handle,
        name=_text(found.name),
        description=_text(found.description),
        backend=_text(_ask("reg_name", c_char_p, _ask("dev_backend_reg", c_void_p, handle))),
        kind=found.kind,
        identity=_text(found.identity),
        free=found.free,
        buffer=_text(_ask("buft_name", c_char_p, buffer)),
        buffer_handle=buffer,
    )


@cache
def _load_extra_backend() -> None:
    # llama.cpp's tools also try every libggml-* in the current folder, which may be a download.
    path = os.environ.get("GGML_BACKEND_PATH")
    if path and not library.function("ggml_backend_load", c_void_p, c_char_p)(os.fsencode(path)):
        raise EngineError(f"GGML_BACKEND_PATH names {path}, which is no backend for this engine.")


@cache
def _add_server(endpoint: str) -> None:
    backend = library.function("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"RPC")
    if not backend:
        raise OptionError(
            "--rpc needs the engine's RPC backend: reinstall llama-cpp-python with "
            "CMAKE_ARGS=-DGGML_RPC=on."
        )
    host, _, port = endpoint.rpartition(":")
    try:  # ggml says neither that a server is missing nor why.
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise EngineError(f"No RPC server answers at {endpoint} ({error}): start it.") from None
    look_up = library.function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    add = CFUNCTYPE(c_void_p, c_char_p)(look_up(backend, b"ggml_backend_rpc_add_server"))
    if not (server := add(endpoint.encode())):
        raise EngineError(f"{endpoint} is no RPC server of this engine's version.")
    library.function("ggml_backend_register", None, c_void_p)(server)


def available(servers: Iterable[str] = ()) -> list[Device]:
    """Every device, with the CPU and those of these RPC servers."""
    library.start()
    _load_extra_backend()
    for endpoint in servers:
        _add_server(endpoint)
    count = library.function("ggml_backend_dev_count", c_size_t)()
    get = library.function("ggml_backend_dev_get", c_void_p, c_size_t)
    return [_describe(get(index)) for index in range(count)]

"""The devices that ggml can compute on."""

import socket
from collections.abc import Iterable
from ctypes import CFUNCTYPE, byref, c_char_p, c_void_p
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from imatrix.engine.abi.library import llama, start
from imatrix.errors import EngineError, OptionError

CPU = llama.GGML_BACKEND_DEVICE_TYPE_CPU
GPU = llama.GGML_BACKEND_DEVICE_TYPE_GPU
INTEGRATED = llama.GGML_BACKEND_DEVICE_TYPE_IGPU
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Device:
    """Asking for its memory or its buffer opens a GPU, so that waits until it is needed."""

    handle: int
    name: str
    backend: str
    kind: int

    @cached_property
    def _properties(self) -> Any:
        found = llama.ggml_backend_dev_props()
        llama.ggml_backend_dev_get_props(self.handle, byref(found))
        return found

    @property
    def description(self) -> str:
        return _text(self._properties.description)

    @property
    def identity(self) -> str:
        """Equal for one card seen through two backends; empty if unknown."""
        return _text(self._properties.device_id)

    @property
    def free(self) -> int:
        """As it was when this object first asked."""
        return int(self._properties.memory_free)

    @property
    def total(self) -> int:
        return int(self._properties.memory_total)

    @property
    def unified(self) -> bool:
        """Whether it takes its memory from the host's. Metal does, yet calls itself a card."""
        return self.kind == INTEGRATED or self.backend in ("MTL", "Metal")

    @property
    def buffer_handle(self) -> int:
        return int(llama.ggml_backend_dev_buffer_type(self.handle))

    @property
    def buffer(self) -> str:
        return _text(llama.ggml_backend_buft_name(self.buffer_handle))

    @property
    def splits_rows(self) -> bool:
        """Whether its backend can cut a weight across devices by rows."""
        backend = llama.ggml_backend_dev_backend_reg(self.handle)
        name = b"ggml_backend_split_buffer_type"
        return bool(llama.ggml_backend_reg_get_proc_address(backend, name))

    def __str__(self) -> str:
        return f"{self.name} ({self.description}, {self.free / 2**30:.1f} GiB free)"


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _describe(handle: int) -> Device:
    backend = llama.ggml_backend_reg_name(llama.ggml_backend_dev_backend_reg(handle))
    name = llama.ggml_backend_dev_name(handle)
    kind = llama.ggml_backend_dev_type(handle)
    return Device(handle, _text(name), _text(backend), kind)


@cache
def _add_server(endpoint: str) -> None:
    if not (backend := llama.ggml_backend_reg_by_name(b"RPC")):
        raise OptionError(
            "--rpc needs the engine's RPC backend; build that with: "
            + llama.build.rebuilding("-DGGML_RPC=on")
        )
    host, _, port = endpoint.rpartition(":")
    try:  # ggml says neither that a server is missing nor why.
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise EngineError(f"No RPC server answers at {endpoint} ({error}): start it.") from None
    address = llama.ggml_backend_reg_get_proc_address(backend, b"ggml_backend_rpc_add_server")
    add = CFUNCTYPE(c_void_p, c_char_p)(address)
    if not (server := add(endpoint.encode())):
        raise EngineError(f"{endpoint} is no RPC server of this engine's version.")
    llama.ggml_backend_register(server)


def available(servers: Iterable[str] = ()) -> list[Device]:
    """Every device, with the CPU and those of these RPC servers."""
    start()
    for endpoint in servers:
        _add_server(endpoint)
    count = llama.ggml_backend_dev_count()
    return [_describe(llama.ggml_backend_dev_get(index)) for index in range(count)]

"""The devices that ggml can compute on, and those of them that a model will use."""

import os
import socket
from ctypes import CFUNCTYPE, Structure, byref, c_bool, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from imatrix.engine import library
from imatrix.engine.options import EngineOptions
from imatrix.errors import EngineError, OptionError

_CPU, _GPU, _INTEGRATED = 0, 1, 2  # enum ggml_backend_dev_type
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


def available(options: EngineOptions) -> list[Device]:
    """Every device, with the CPU and those of the options' RPC servers."""
    library.start()
    _load_extra_backend()
    for endpoint in options.rpc:
        _add_server(endpoint)
    count = library.function("ggml_backend_dev_count", c_size_t)()
    get = library.function("ggml_backend_dev_get", c_void_p, c_size_t)
    return [_describe(get(index)) for index in range(count)]


def besides_cpu(devices: list[Device]) -> list[Device]:
    return [device for device in devices if device.kind != _CPU]


def gpus(devices: list[Device]) -> list[Device]:
    """What llama.cpp uses, in its order: remote devices, then cards or else integrated GPUs."""
    remote = [device for device in devices if device.backend == "RPC"]
    cards: dict[str, Device] = {}
    for device in devices:
        if device.kind == _GPU and device not in remote:
            cards.setdefault(device.identity or device.name, device)
    integrated = [device for device in devices if device.kind == _INTEGRATED]
    integrated = [device for device in integrated if device.backend == integrated[0].backend]
    return remote + (list(cards.values()) or integrated)


def chosen(devices: list[Device], options: EngineOptions) -> list[Device]:
    """Those of `devices` that share the model's layers, in the order of --tensor-split."""
    if "none" in options.device:
        return []
    named = {device.name: device for device in besides_cpu(devices)}
    for name in options.device:
        if name not in named:
            raise OptionError(
                f"--device: there is no device {name}; choose from {', '.join([*named, 'none'])}."
            )
    sharing = [named[name] for name in dict.fromkeys(options.device)] or gpus(devices)
    if options.split_mode != "none" or not sharing:
        return sharing
    if options.main_gpu >= len(sharing):
        raise OptionError(f"--main-gpu counts from 0 to {len(sharing) - 1} with these devices.")
    return [sharing[options.main_gpu]] if options.main_gpu >= 0 else []


def tensor_rules(devices: list[Device], options: EngineOptions) -> list[tuple[str, Device]]:
    """The options' rules, each with the device that owns its buffer."""
    owners = {device.buffer: device for device in devices}
    for _, buffer in options.tensor_rules():
        if buffer not in owners:
            raise OptionError(
                f"--override-tensor: there is no buffer {buffer}; choose from {', '.join(owners)}."
            )
    return [(pattern, owners[buffer]) for pattern, buffer in options.tensor_rules()]


class Listing:
    """What --list-devices shows, for a worker to answer."""

    def __init__(self, options: EngineOptions) -> None:
        self._devices = besides_cpu(available(options))

    def lines(self) -> list[str]:
        described = [f"{device}, buffer {device.buffer}" for device in self._devices]
        return described or ["The engine sees no device but the CPU."]

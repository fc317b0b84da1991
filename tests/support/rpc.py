"""Devices whose memory is not the host's, and a view of what the engine puts where.

They are ggml's RPC backend and a server on this machine, built for the installed engine, so the
code for GPUs can run without one.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from imatrix.options.engine import EngineOptions
from imatrix.workers.process import Remote
from tests.support import llama_tools
from tests.support.cache import cached, folder

LOOPBACK = "127.0.0.1"  # The protocol has no authentication: never serve another address.
BACKEND_SOURCES = ("ggml-rpc.cpp", "log.cpp", "transport.cpp")
INCLUDES = ("ggml/include", "ggml/src", "common", "include", "vendor")


def _compile(output: Path, *arguments: object) -> None:
    tools = llama_tools.tools()
    search = (
        f"-rpath,{tools}" if sys.platform == "darwin" else f"--disable-new-dtags,-rpath,{tools}"
    )
    includes = [f"-I{llama_tools.source() / part}" for part in INCLUDES]
    flags = ["-std=c++17", "-O1", "-DNDEBUG", *includes, f"-L{tools}", f"-Wl,{search}"]
    llama_tools.run(
        llama_tools.COMPILER, *flags, "-o", output, *arguments, "-lggml-base", "-lpthread"
    )


def _beside_tools(name: str) -> str:
    return f"{llama_tools.tools().relative_to(folder()).as_posix()}-rpc/{name}"


def backend() -> Path:
    """The library to name in GGML_BACKEND_PATH."""
    sources = [llama_tools.source() / "ggml/src/ggml-rpc" / name for name in BACKEND_SOURCES]
    flags = ["-shared", "-fPIC", "-DGGML_BACKEND_DL", *sources]
    return cached(_beside_tools("libggml-rpc.so"), lambda path: _compile(path, *flags))


def server() -> Path:
    flags = [
        llama_tools.source() / "tools/rpc/rpc-server.cpp",
        "-lllama-common",
        "-lllama",
        "-lggml",
    ]
    return cached(_beside_tools("rpc-server"), lambda path: _compile(path, *flags))


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(devices: int = 1) -> Iterator[str]:
    """Serves the CPU as that many devices, to one client at a time, and yields HOST:PORT."""
    port = free_port()
    command = [server(), "--host", LOOPBACK, "--port", str(port), "--threads", "1"]
    command += ["--device", ",".join(["CPU"] * devices)]
    environment = os.environ | {"GGML_BACKEND_PATH": str(backend())}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as process:
        try:
            while True:
                if process.poll() is not None:
                    raise RuntimeError(f"{command} ended with status {process.returncode}")
                with contextlib.suppress(ConnectionRefusedError):
                    socket.create_connection((LOOPBACK, port)).close()
                    break
                time.sleep(0.02)
            yield f"{LOOPBACK}:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def rpc_server():
    """HOST:PORT of two devices, RPC0 and RPC1, for `rpc=`. Workers get the backend for them."""
    with pytest.MonkeyPatch.context() as patch, serving(devices=2) as endpoint:
        patch.setenv("GGML_BACKEND_PATH", str(backend()))
        yield endpoint


def inspector():
    return Remote(f"{__name__}:Inspector")


class Inspector:
    """Lives in a worker. Options come as dicts of keywords."""

    def resolve(self, path, options, size=64, draft=None, **demand):
        from imatrix.engine.model import footprint, placement

        demanded = footprint.Demand(size, **demand)
        return placement.resolve(path, EngineOptions(**options), demanded, draft)

    def free(self, options):
        from imatrix.engine.abi import devices

        return {each.name: each.free for each in devices.available(EngineOptions(**options).rpc)}

    def log(self, path, options, size=64):
        """All that llama.cpp says while it loads the model and makes a context."""
        from imatrix.engine.abi import log
        from imatrix.engine.model import loading

        texts = []
        with (
            log.listening(texts.append),
            loading.Model(path, EngineOptions(**options)) as model,
        ):
            model.new_context(size, 1)
        return "".join(texts)

    def unused_gpu(self, path, options, driver_file):
        from imatrix.engine.model import placement

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(placement, "_DRIVERS", [("an NVIDIA GPU", "-DGGML_CUDA=on", driver_file)])
            patch.setattr(placement.platform, "system", lambda: "Linux")
            return self.resolve(path, options)


def layer_devices(log):
    """The device of each layer, the output last."""
    return re.findall(r"layer +\d+ assigned to device (\w+)", log)


def mebibytes(log, device, kind=r"\w+"):
    """What the log says was allocated on `device`: of every kind, or of one such as model."""
    return sum(map(float, re.findall(rf"\b{device}\S* +{kind} buffer size = +([\d.]+)", log)))

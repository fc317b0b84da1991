"""ggml's RPC backend and its server, built for the installed engine.

A server on this machine is a device whose memory is not the host's, so the code for GPUs can run
without one. Run `python -m tests.support.rpc_backend` to build both and print where they lie.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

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


if __name__ == "__main__":
    print(f"backend: {backend()}")
    print(f"server:  {server()}")

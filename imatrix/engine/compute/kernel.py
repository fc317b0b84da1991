"""Compiles and loads kernel.c. Without a C compiler there is no kernel, and NumPy does its work."""

import functools
import os
import platform
import shlex
import subprocess
from pathlib import Path

from imatrix.engine import cache
from imatrix.engine.abi.kernel import Kernel, bind

SOURCE = Path(__file__).with_suffix(".c")


@functools.cache
def load(*defines: str) -> Kernel | None:
    # The engine's own install needs a compiler, so there nearly always is one.
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    command = [
        *shlex.split(os.environ.get("CC") or "cc"),
        *("-O3", native, "-ffp-contract=fast", "-shared", "-fPIC"),
        *(f"-D{name}" for name in defines),
    ]
    path = cache.entry("kernel", command, SOURCE.read_bytes()).with_suffix(".so")
    try:
        if not path.exists():
            with cache.filling(path) as built:
                subprocess.run(
                    [*command, SOURCE, "-o", built],
                    check=True,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                )
        return bind(path)
    except (OSError, subprocess.CalledProcessError):
        return None

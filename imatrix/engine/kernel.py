"""Compiles and loads kernel.c. Without a C compiler there is no kernel, and NumPy does its work."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
from ctypes import c_int64, c_void_p
from pathlib import Path

from imatrix.engine import cache

SOURCE = Path(__file__).with_suffix(".c")


@functools.cache
def load(*defines: str) -> ctypes.CDLL | None:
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
        kernel = ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError):
        return None
    rows = (c_void_p, c_int64, c_void_p)
    weight = (c_void_p, c_int64, c_int64, c_int64, c_void_p, c_int64, c_int64)
    kernel.multiply.argtypes = (*weight, *rows, *rows, c_int64, c_void_p)
    kernel.accumulate.argtypes = (*rows, c_int64, c_int64, c_void_p, c_void_p)
    kernel.multiply.restype = kernel.accumulate.restype = None
    kernel.scratch_bytes.restype = c_int64
    if "PAIRS" not in defines:
        keys = (c_void_p, c_int64, c_int64)
        queries = (*keys, c_int64, c_int64, c_int64)
        how = (c_void_p, c_void_p, ctypes.c_float)
        kernel.attend.argtypes = [*queries, *keys, *keys, *how, *keys, c_void_p]
        kernel.attend.restype = None
        kernel.attention_bytes.argtypes, kernel.attention_bytes.restype = [c_int64] * 3, c_int64
    return kernel

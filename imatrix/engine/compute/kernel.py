"""Compiles and loads our C kernel. Without a compiler there is none, and NumPy does its work."""

import functools
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from imatrix.engine.abi.kernel import Kernel, bind
from imatrix.errors import EngineError
from imatrix.store import cache


def read_source(*parts: str) -> bytes:
    folder = Path(__file__).with_name("kernel_source")
    return b"".join((folder / f"{part}.h").read_bytes() for part in parts)


SOURCE = read_source(
    "vectors", "narrowing", "tiles", "products", "sums",
    "attention", "narrow_attention", "softmax", "rounding", "codebook",
)  # fmt: skip

_WINDOWS = sys.platform == "win32"
# With Windows' unwind tables, GCC neither aligns the stack for AVX nor always compiles AVX-512.
_OF_THE_SYSTEM = "-fno-asynchronous-unwind-tables" if _WINDOWS else "-fPIC"
_COMPILERS = ("cc", "gcc", "clang")  # MSVC lacks the vector extensions.


@functools.cache
def load(*defines: str, source: bytes = SOURCE, fused: bool = True) -> Kernel | None:
    try:
        return build(*defines, source=source, fused=fused)
    except EngineError:
        return None


def build(*defines: str, source: bytes = SOURCE, fused: bool = True) -> Kernel:
    """Like `load`, but raises EngineError with the reason why there is no kernel."""
    command = compiler()
    arm = platform.machine().lower() in ("arm64", "aarch64")
    flags = ["-O3", "-mcpu=native" if arm else "-march=native", "-shared"]
    flags.append("-ffp-contract=fast" if fused else "-ffp-contract=off")
    flags.append("-fno-math-errno")  # Or a square root would need the C library.
    command += [*flags, _OF_THE_SYSTEM, *(f"-D{name}" for name in defines)]
    path = cache.entry("kernel", command, source)
    path = path.with_suffix(".dll" if _WINDOWS else ".so")
    try:
        if not path.exists():
            with cache.filling(path) as built:
                # By plain names, since a compiler on Windows may not take others.
                subprocess.run(
                    [*command, "-x", "c", "-", "-o", built.name],
                    input=source,
                    cwd=built.parent,
                    check=True,
                    capture_output=True,
                )
        return bind(path)
    except subprocess.CalledProcessError as error:
        words = " ".join(error.stderr.decode(errors="replace").split())[:200]
        raise EngineError(f"{command[0]} could not compile it: {words}") from None
    except OSError as error:
        raise EngineError(str(error)) from None


def compiler() -> list[str]:
    """The command in CC, or else the first of the usual ones that is on the PATH."""
    try:  # On Windows a backslash escapes nothing.
        words = shlex.split(os.environ.get("CC", ""), posix=not _WINDOWS)
    except ValueError as error:
        raise EngineError(f"CC is no command: {error}") from None
    words = [word.strip('"') for word in words]
    names = [words[0]] if words else _COMPILERS
    for name in names:
        # Not shutil.which, which on Windows looks in the current folder first.
        folders = [Path.cwd()] if Path(name).name != name else map(Path, os.get_exec_path())
        for folder in filter(Path.is_absolute, folders):
            for path in (folder / name, folder / f"{name}.exe"):
                if os.access(path, os.X_OK) and path.is_file():
                    return [str(path), *words[1:]]
    raise EngineError(f"there is no {' or '.join(names)}")

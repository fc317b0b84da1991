"""Opens a build's shared libraries, and those of its backends that are plug-ins."""

import contextlib
import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING

from imatrix.builds import Build
from imatrix.errors import EngineError

if TYPE_CHECKING:
    from imatrix.engine.abi.binding import Binding

_EXTRA_BACKEND = "GGML_BACKEND_PATH"


def _away(build: Build) -> contextlib.AbstractContextManager[None]:
    # The current folder may be a download. ggml looks for plug-ins there, Windows for any
    # library, and so does Linux, given the empty entries that CMake leaves in a search path.
    return contextlib.chdir(build.libraries)


def load(build: Build, library: str = "llama") -> list[ctypes.CDLL]:
    """The libraries in which to look a name up, in order."""
    # Except on Windows, llama answers for the libraries that it links to. Opening those by name
    # could load second copies, with tables that nobody has filled.
    names = ("ggml-base", "ggml", library) if sys.platform == "win32" else (library,)
    try:
        with _away(build):
            return [_open(path) for path in map(build.library, names) if path]
    except OSError as error:
        raise build.unusable(
            f"cannot be loaded ({error})", "install what it lacks, build it on this machine"
        ) from None


def _open(path: Path) -> ctypes.CDLL:
    tried = {path}
    while True:
        try:
            return ctypes.CDLL(str(path), winmode=0)  # With PATH, where CUDA's libraries are.
        except OSError as error:
            # `cmake --install` leaves a library with no way to find its neighbours.
            missing = path.parent / str(error).partition(":")[0]
            if missing in tried or not os.path.isfile(missing):  # noqa: PTH113
                raise
            tried.add(missing)
            _open(missing)


def load_backends(llama: "Binding") -> None:
    """Registers the build's plug-ins, and the one that GGML_BACKEND_PATH names."""
    # ggml would load that one along with the others, and say nothing if it failed.
    extra = os.environ.pop(_EXTRA_BACKEND, "")
    path = os.fsencode(Path(extra).absolute())
    try:
        with _away(llama.build):
            cpu = _cpu(llama)
            if extra and not llama.ggml_backend_load(path):
                raise EngineError(
                    f"{_EXTRA_BACKEND} names {extra}, which is no backend for this engine."
                )
    finally:
        if extra:
            os.environ[_EXTRA_BACKEND] = extra
    # The CPU backend's own functions, from whichever of its variants ggml has chosen.
    backend = llama.ggml_backend_dev_backend_reg(cpu)
    if known := llama.ggml_backend_reg_get_proc_address(backend, b"ggml_backend_set_n_threads"):
        llama.libraries.append(_owner(known))


def _cpu(llama: "Binding") -> int:
    def device() -> int:
        return int(llama.ggml_backend_dev_by_type(llama.GGML_BACKEND_DEVICE_TYPE_CPU) or 0)

    if not device():
        libraries = llama.build.libraries
        places = libraries, libraries.parent / "bin"
        if folder := next((place for place in places if _has_cpu(place)), None):
            llama.ggml_backend_load_all_from_path(os.fsencode(folder))
        else:  # A package that has compiled its own folder in.
            llama.ggml_backend_load_all()
    if not device():
        raise llama.build.unusable(
            "has no CPU backend that this machine can load",
            f"rebuild it ({llama.build.rebuilding()})",
        )
    return device()


def _has_cpu(folder: Path) -> bool:
    return any(path.suffix in (".so", ".dll") for path in folder.glob("*ggml-cpu*"))


def _owner(address: int) -> ctypes.CDLL:
    """The loaded library that holds an address."""
    if sys.platform == "win32":
        handle = c_void_p()
        from_address = 4
        ctypes.windll.kernel32.GetModuleHandleExW(from_address, c_void_p(address), byref(handle))
        return ctypes.CDLL("ggml-cpu", handle=handle.value)
    found = (c_char_p * 4)()  # A Dl_info, which begins with the file's name.
    ctypes.CDLL(None).dladdr(c_void_p(address), found)
    return ctypes.CDLL(os.fsdecode(found[0] or b""), os.RTLD_NOLOAD)

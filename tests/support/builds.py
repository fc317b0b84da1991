"""Builds of llama.cpp other than the installed one: from conda-forge, and compiled here."""

import os
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from tests.support import llama_tools
from tests.support.cache import cached, folder

CONDA_NEWEST = 9222  # The newest of conda-forge's builds that has been tried.
SOFTWARE_DRIVERS = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))

# Only the libraries, and as quickly as they compile: they run tiny models.
_CHEAP = (
    "-DCMAKE_BUILD_TYPE=Plain",  # A type that adds no flags of its own.
    "-DCMAKE_C_FLAGS=-O1 -DNDEBUG",
    "-DBUILD_SHARED_LIBS=ON",
    *(f"-DGGML_{name}=OFF" for name in ("NATIVE", "OPENMP", "CCACHE")),
    *(f"-DLLAMA_BUILD_{name}=OFF" for name in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "APP")),
)
# For a release of llama-cpp-python, which runs real models: only the CPU's backend must be fast.
_CHEAP_PACKAGE = """
set(CMAKE_CXX_FLAGS_RELEASE -DNDEBUG CACHE STRING "")
set(LLAVA_BUILD OFF CACHE BOOL "")
function(adjust)
    target_compile_options(ggml-cpu PRIVATE -O2)
    target_precompile_headers(llama PRIVATE <algorithm> <functional> <map> <memory> <set> <vector>)
    add_executable(llama-imatrix vendor/llama.cpp/tools/imatrix/imatrix.cpp)
    target_link_libraries(llama-imatrix PRIVATE $<IF:$<TARGET_EXISTS:common>,common,llama-common>)
    llama_cpp_python_install_target(llama-imatrix)
endfunction()
cmake_language(DEFER CALL adjust)
"""
_PLUG_IN = """
#include "ggml-cpu.h"
extern "C" ggml_backend_reg_t ggml_backend_init() { return ggml_backend_cpu_reg(); }
extern "C" int ggml_backend_score() { return 1; }
"""


def conda_program() -> str | None:
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def conda(name: str, package: str, *options: str) -> Path:
    """An environment with one package of conda-forge."""

    def create(path: Path) -> None:
        if not (program := conda_program()):
            raise RuntimeError(f"Fetching {package} from conda-forge needs micromamba or conda.")
        channel = "--override-channels", "--channel", "conda-forge"
        llama_tools.run(program, "create", "--yes", "--prefix", path, *channel, *options, package)

    return _in_place(f"conda/{name}", create)


def conda_llama_cpp(number: int) -> Path:
    """The prefix of conda-forge's CPU build with this number."""
    return conda(f"llama.cpp-{number}", f"llama.cpp={number}=cpu*")


def software_vulkan() -> dict[str, str]:
    """The environment in which those builds take Mesa's software driver for a GPU."""
    return {"VK_DRIVER_FILES": str(SOFTWARE_DRIVERS[0]), "GGML_VK_VISIBLE_DEVICES": "0"}


def compiled(name: str, *options: str, target: str = "all") -> Path:
    """A CMake build folder of the installed engine's source."""

    def build(path: Path) -> None:
        llama_tools.run("cmake", "-S", llama_tools.source(), "-B", path, *_CHEAP, *options)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or os.cpu_count()
        llama_tools.run("cmake", "--build", path, "--parallel", jobs, "--target", target)

    return _in_place(f"{llama_tools.RELEASE}/builds/{name}", build)


def vulkan_backend() -> Path:
    """The installed engine's Vulkan backend, for GGML_BACKEND_PATH.

    It needs Debian's glslc, libvulkan-dev and spirv-headers, and newer headers than Debian 12's.
    """
    os.environ["CPLUS_INCLUDE_PATH"] = str(conda("vulkan-headers", "libvulkan-headers") / "include")
    options = "-DGGML_VULKAN=ON", "-DGGML_BACKEND_DL=ON", "-DCMAKE_CXX_FLAGS=-DNDEBUG"
    return compiled("vulkan", *options, target="ggml-vulkan") / "bin/libggml-vulkan.so"


def packaged(version: str) -> Path:
    """A release of llama-cpp-python as pip installs it, with its llama-imatrix beside it."""

    def install(path: Path) -> None:
        (settings := path.with_name("cheap.cmake")).write_text(_CHEAP_PACKAGE)
        llama_tools.run(
            *(sys.executable, "-m", "pip", "install", "--no-deps", "--target", path),
            "--no-cache-dir",  # Else pip would give this slow build to whoever asks next.
            f"--config-settings=cmake.define.CMAKE_PROJECT_TOP_LEVEL_INCLUDES={settings}",
            f"llama-cpp-python=={version}",
        )

    return cached(f"packaged/{version}", install)


def with_plug_ins() -> Path:
    """The installed engine as a prefix in which the CPU's backend is a plug-in.

    Only ggml's registry differs in such a build, so only that is compiled.
    """

    def assemble(path: Path) -> None:
        lib, source = path / "lib", llama_tools.source()
        shutil.copytree(source / "ggml/include", path / "include")
        shutil.copy(source / "include/llama.h", path / "include")
        for each in (lib, path / "bin"):
            each.mkdir()
        for library in llama_tools.tools().glob("lib*.so*"):
            shutil.copy(library, lib)
        flags = "-shared", "-fPIC", "-DNDEBUG", f"-I{path / 'include'}", f"-L{lib}"
        registry = [source / f"ggml/src/ggml-backend-{part}.cpp" for part in ("reg", "dl")]
        for name in sorted(lib.glob("libggml.so*"))[1:]:
            name.unlink()
            name.symlink_to("libggml.so")
        compiling = llama_tools.COMPILER, "-std=c++17", *flags, "-Wl,-rpath,$ORIGIN/../lib"
        llama_tools.run(*compiling, *registry, "-lggml-base", "-o", lib / "libggml.so")
        (entry := path / "entry.cpp").write_text(_PLUG_IN)
        llama_tools.run(*compiling, entry, "-lggml-cpu", "-o", path / "bin/libggml-cpu-any.so")
        (lib / "libggml-cpu.so").unlink()

    return cached(f"{llama_tools.tools().relative_to(folder()).as_posix()}-plug-ins", assemble)


def _in_place(name: str, make) -> Path:
    """Like `cached`, for folders that record their own path and so cannot be moved."""
    path = folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not (path / ".finished").exists():
            make(path)
            (path / ".finished").touch()
    return path

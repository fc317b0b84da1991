"""Builds of llama.cpp other than the installed one: from conda-forge, and compiled here."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

import imatrix
from imatrix.builds import find
from tests.support import llama_tools
from tests.support.cache import cached, folder
from tests.support.distances import largest_distance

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
        program = conda_program()
        if not program:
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
        settings = path.with_name("cheap.cmake")
        settings.write_text(_CHEAP_PACKAGE)
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", path]
        llama_tools.run(
            *pip,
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
        lib = path / "lib"
        source = llama_tools.source()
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
        entry = path / "entry.cpp"
        entry.write_text(_PLUG_IN)
        llama_tools.run(*compiling, entry, "-lggml-cpu", "-o", path / "bin/libggml-cpu-any.so")
        (lib / "libggml-cpu.so").unlink()

    return cached(f"{llama_tools.tools().relative_to(folder()).as_posix()}-plug-ins", assemble)


@dataclass
class Engine:
    """A build, by its folder, its number on conda-forge or its version of llama-cpp-python."""

    environment: dict[str, str]  # Under which our commands run on it.
    tool: Path  # Its llama-imatrix.

    @classmethod
    def named(cls, name: str) -> "Engine":
        if name == llama_tools.ENGINE.version:
            return cls({"IMATRIX_LLAMA_CPP": ""}, llama_tools.tool("llama-imatrix"))
        if re.fullmatch(r"\d+\.\d+\.\d+", name):
            site = packaged(name)
            path = os.pathsep.join([str(site), *sys.path])
            return cls(
                {"IMATRIX_LLAMA_CPP": "", "PYTHONPATH": path},
                _llama_imatrix(site / "llama_cpp/lib"),
            )
        folder = conda_llama_cpp(int(name)) if name.isdecimal() else Path(name)
        return cls({"IMATRIX_LLAMA_CPP": str(folder)}, _llama_imatrix(folder))

    def command(self, *arguments: object) -> dict:
        """What one of our commands prints with --json. A refusal raises RuntimeError."""
        words = [sys.executable, "-m", "imatrix", *map(str, arguments), "--json"]
        environment = os.environ | self.environment
        done = subprocess.run(words, env=environment, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise RuntimeError(done.stderr.strip().splitlines()[-1])
        return json.loads(done.stdout)

    def distance_from_tool(self, model: Path, text: Path, folder: Path) -> float:
        """Leaves our imatrix in `folder`, as ours.gguf."""
        shared = "-m", model, "-f", text, "-c", 128, "--chunks", 2, "-t", 1
        ours = folder / "ours.gguf"
        theirs = folder / "theirs.gguf"
        self.command("collect", *shared, "--matmul", "ggml", "-o", ours)
        llama_tools.run(self.tool, *shared, "-b", 128, "--no-ppl", "-o", theirs)
        return largest_distance(imatrix.load(ours), imatrix.load(theirs))


def _llama_imatrix(build: Path) -> Path:
    libraries = find(build).libraries
    beside = libraries / "llama-imatrix"
    return beside if beside.is_file() else libraries.parent / "bin/llama-imatrix"


def _in_place(name: str, make) -> Path:
    """Like `cached`, for folders that record their own path and so cannot be moved."""
    path = folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not (path / ".finished").exists():
            make(path)
            (path / ".finished").touch()
    return path

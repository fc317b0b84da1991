"""Packs scripts/gpu-check for an x86-64 Linux machine that has a GPU and Python, but no network.

It writes out/gpu-check.tar.xz, with our dependencies and conda-forge's Vulkan build of llama.cpp.
There, run: tar xf gpu-check.tar.xz && gpu-check/scripts/gpu-check

With --cuda it holds llama.cpp's source instead, which gpu-check/scripts/gpu-build compiles first.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from scripts.gpu_check import TOOLS
from scripts.platforms import ROOT, packages
from tests.support import builds, llama_tools

# What CMake needs of llama.cpp's source to build those.
SOURCE = (
    "CMakeLists.txt", "LICENSE", "cmake", "common", "ggml", "include", "licenses", "src", "tools",
    "vendor",
)  # fmt: skip
LARGEST = 64 << 20  # So that it can be sent to machines that take only small files.
SUPPORT = "convert", "distances", "random_models", "text"  # What the check needs of tests/support.
UNUSED = {"__pycache__", "hf_xet", "tests"}
# The build's BLAS backend needs hundreds of megabytes of MKL, and ggml accepts a missing backend.
_NO_BLAS = "void *ggml_backend_blas_reg(void) { return 0; }"


def copy_engine(prefix: Path, target: Path) -> None:
    for name in ("bin", "lib", "include"):
        (target / name).mkdir(parents=True)
    for header in (*prefix.glob("include/gg*.h"), *prefix.glob("include/llama*.h")):
        shutil.copy(header, target / "include")
    programs = [shutil.copy(prefix / "bin" / name, target / "bin") for name in TOOLS]
    listing = llama_tools.run("ldd", *(prefix / "bin" / Path(each).name for each in programs))
    for library in set(map(Path, re.findall(rf"=> ({re.escape(str(prefix))}\S+)", listing))):
        copy = target / "lib" / library.name
        if "blas" in library.name:
            compiling = "cc", "-shared", "-xc", "-", "-o", copy
            subprocess.run(compiling, input=_NO_BLAS, text=True, check=True)
        elif "mkl" not in library.name:
            shutil.copy(library, copy)
        if copy.exists() and library.name.startswith(("libggml", "libllama")):
            copy.with_name(f"{library.name.partition('.')[0]}.so").symlink_to(copy.name)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_pack", description=__doc__)
    parser.add_argument("python", nargs="?", default="3.12", help="that machine's version (3.12)")
    parser.add_argument("--cuda", action="store_true", help="for CUDA, in place of Vulkan")
    return parser.parse_args()


def main() -> None:
    options = parse()
    parts = {name: ROOT / name for name in ("imatrix", "data", "scripts")}
    parts["imatrix/data"] = parts["data"]
    for name in SUPPORT:
        parts[f"tests/support/{name}.py"] = ROOT / f"tests/support/{name}.py"
    platform = "manylinux_2_28_x86_64,manylinux2014_x86_64"
    parts["packages"] = packages(platform, python=options.python)
    output = ROOT / "out/gpu-check.tar.xz"
    output.parent.mkdir(exist_ok=True)

    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name in UNUSED else member

    with tempfile.TemporaryDirectory() as engine, tarfile.open(output, "w:xz", preset=2) as archive:
        if options.cuda:
            parts |= {f"llama.cpp/{name}": llama_tools.source() / name for name in SOURCE}
        else:
            copy_engine(builds.conda_llama_cpp(builds.CONDA_NEWEST), Path(engine))
            parts["llama.cpp"] = Path(engine)
        for name, path in parts.items():
            archive.add(path, f"gpu-check/{name}", filter=wanted)
    size = output.stat().st_size
    print(f"{output}: {size / 2**20:.0f} MiB")
    if size > LARGEST:
        sys.exit(f"That is more than {LARGEST >> 20} MiB; add what the check can spare to UNUSED.")


if __name__ == "__main__":
    main()

"""Packs scripts/gpu-check for an x86-64 Linux machine that has a GPU and Python, but no network.

Usage: python -m scripts.gpu_pack [PYTHON_VERSION]
It writes out/gpu-check.tar.xz, with conda-forge's Vulkan build of llama.cpp and our dependencies.
There, run: tar xf gpu-check.tar.xz && gpu-check/scripts/gpu-check
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from scripts.platforms import ROOT, packages
from tests.support import builds, llama_tools

TOOLS = "llama-imatrix", "llama-perplexity"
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


def main() -> None:
    version = sys.argv[1] if len(sys.argv) > 1 else "3.12"
    parts = {name: ROOT / name for name in ("imatrix", "data", "scripts")}
    parts["imatrix/data"] = parts["data"]
    for name in SUPPORT:
        parts[f"tests/support/{name}.py"] = ROOT / f"tests/support/{name}.py"
    parts["packages"] = packages("manylinux_2_28_x86_64,manylinux2014_x86_64", python=version)
    output = ROOT / "out/gpu-check.tar.xz"
    output.parent.mkdir(exist_ok=True)

    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name in UNUSED else member

    with tempfile.TemporaryDirectory() as engine, tarfile.open(output, "w:xz", preset=2) as archive:
        copy_engine(builds.conda_llama_cpp(builds.CONDA_NEWEST), Path(engine))
        for name, path in (parts | {"engine": engine}).items():
            archive.add(path, f"gpu-check/{name}", filter=wanted)
    print(f"{output}: {output.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()

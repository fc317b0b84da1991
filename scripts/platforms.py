"""Runs the commands on Windows under Wine, and on 64-bit ARM under qemu, from x86-64 Linux.

Usage: python -m scripts.platforms [windows] [aarch64]
Each gets conda-forge's Python for that platform, and llama.cpp cross-compiled for it. It needs
micromamba or conda, and Debian's wine, wine64, g++-mingw-w64-x86-64-posix, qemu-user,
g++-aarch64-linux-gnu and clang.
"""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import imatrix
from tests.support import builds, llama_tools, random_models as models
from tests.support.cache import cached, folder
from tests.support.distances import largest_distance
from tests.support.runs import smallest_budget
from tests.support.text import write_text

ROOT = Path(__file__).resolve().parent.parent
PYTHON = "3.11"  # Later ones ask Windows about itself in a way that Wine 8 lacks.
CHUNKS = 12
# Packages that are written in Rust take their random numbers from a library that Wine 8 lacks.
_RANDOM = """
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL ProcessPrng(void *data, SIZE_T size) { return RtlGenRandom(data, size); }
"""


@dataclass
class Platform:
    python: list[object]
    environment: dict[str, str]
    build: Path
    spell: Callable[[Path], str] = str  # A path as the platform writes it.
    second_compiler: str = ""

    def with_compiler(self, command: str) -> "Platform":
        return replace(self, environment=self.environment | {"CC": command})

    def start(self, *arguments: object) -> subprocess.Popen:
        words = [self.spell(each) if isinstance(each, Path) else str(each) for each in arguments]
        command = [*self.python, "-m", "imatrix", *words, "--llama-cpp", self.spell(self.build)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([*command, "--json"], env=os.environ | self.environment, **pipes)

    def run(self, *arguments: object) -> dict:
        return finish(self.start(*arguments), 0)


def finish(process: subprocess.Popen, expected: int) -> dict:
    output, errors = process.communicate()
    assert process.returncode == expected, f"{process.args}:\n{errors.decode(errors='replace')}"
    return json.loads(output)


def packages(tag: str, *more: str, python: str = PYTHON) -> Path:
    """Our dependencies for a platform, without llama-cpp-python."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [need for need in project["dependencies"] if not need.startswith("llama")]
    pip = sys.executable, "-m", "pip", "install", "--only-binary", ":all:", "--no-compile"
    target = "--python-version", python, *(f"--platform={each}" for each in tag.split(","))
    digest = hashlib.sha256(repr([*needs, *more]).encode()).hexdigest()[:8]
    return cached(
        f"packages/{python}-{tag}-{digest}",
        lambda path: llama_tools.run(*pip, *target, "--target", path, *needs, *more),
    )


def windows() -> Platform:
    """Its backends are plug-ins, and the kernel is compiled under Wine by MinGW's GCC."""
    tools = "x86_64-w64-mingw32-{}-posix"
    # Debian's headers have these for processes alone. The structures are the same.
    aliases = [
        f"-DTHREAD_POWER_THROTTLING_{name}=PROCESS_POWER_THROTTLING_{name}"
        for name in ("STATE", "CURRENT_VERSION", "EXECUTION_SPEED")
    ]
    build = builds.compiled(
        "windows",
        "-DCMAKE_SYSTEM_NAME=Windows",
        "-DCMAKE_SYSTEM_PROCESSOR=AMD64",
        "-DGGML_BACKEND_DL=ON",
        f"-DCMAKE_C_COMPILER={tools.format('gcc')}",
        f"-DCMAKE_CXX_COMPILER={tools.format('g++')}",
        f"-DCMAKE_C_FLAGS=-O1 -DNDEBUG {' '.join(aliases)}",
        "-DCMAKE_CXX_FLAGS=-DNDEBUG -Wa,-mbig-obj",
        *(f"-DGGML_{name}=OFF" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2")),
    )
    for runtime in ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll"):
        found = llama_tools.run(tools.format("g++"), f"-print-file-name={runtime}").strip()
        shutil.copy(found, build / "bin")
    prefix = builds.conda(f"python-{PYTHON}-win-64", f"python={PYTHON}", "--platform", "win-64")
    compiling = tools.format("gcc"), "-shared", "-xc", "-", "-o", prefix / "bcryptprimitives.dll"
    subprocess.run(compiling, input=_RANDOM, text=True, check=True)
    site = packages("win_amd64", "colorama")
    compilers = builds.conda("gcc-win-64", "m2w64-gcc", "--platform", "win-64")
    compilers /= "Library/mingw-w64/bin"

    def spell(path: Path) -> str:
        return "Z:" + str(path).replace("/", "\\")

    # The cache of CMake names the source as Linux spells it, which Wine takes on its drive Z:.
    environment = {
        "WINEPREFIX": str(folder() / "wine"),
        "WINEDEBUG": "-all",
        # Python brings Microsoft's C library. Wine's own lacks functions that NumPy calls.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",
        "LC_ALL": "C.UTF-8",
        "PYTHONPATH": f"{spell(ROOT)};{spell(site)}",
        "WINEPATH": spell(compilers),
        "CC": spell(compilers / "gcc.exe"),
    }
    return Platform(["wine", prefix / "python.exe"], environment, build, spell)


def aarch64() -> Platform:
    build = builds.compiled(
        "aarch64",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_CXX_FLAGS=-DNDEBUG",
    )
    prefix = builds.conda(
        f"python-{PYTHON}-aarch64", f"python={PYTHON}", "--platform", "linux-aarch64"
    )
    site = packages("manylinux_2_28_aarch64,manylinux2014_aarch64")
    python, gcc, clang = (prefix / f"bin/cross-{name}" for name in ("python", "gcc", "clang"))
    arguments = '"${@/-mcpu=native/-mcpu=neoverse-n1}"'
    scripts = {
        # Under its own name, by which Python then starts the workers.
        python: f'qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$0" '
        f'"{prefix}/bin/python{PYTHON}" "$@"',
        gcc: f"aarch64-linux-gnu-gcc {arguments}",
        clang: f"clang --target=aarch64-linux-gnu {arguments}",
    }
    for path, command in scripts.items():
        path.write_text(f"#!/usr/bin/env bash\nexec {command}\n")
        path.chmod(0o755)
    environment = {"PYTHONPATH": f"{ROOT}:{site}", "CC": str(gcc)}
    return Platform([python], environment, build, second_compiler=str(clang))


def try_out(platform: Platform, work: Path) -> None:
    """Each result is compared with that of the installed engine on this machine."""
    model = models.moe(work / "модель.gguf", layers=1, experts=4)
    text = write_text(work / "文本.txt", 8000)
    platform.environment["IMATRIX_CACHE"] = platform.spell(work / "cache")
    report = platform.run("doctor")
    assert report["compiler"], report
    if command := platform.second_compiler:
        report = platform.with_compiler(command).run("doctor")
        assert report["compiler"] == command, report
    print(f"  doctor: {report['build']}", flush=True)

    output = work / "матрица.gguf"
    source = "-f", text, "-c", 64, "-t", 1
    collect = "collect", "-m", model, *source, "--chunks", CHUNKS, "--matmul", "kernel"
    process = platform.start(*collect, "-o", output, "--output-frequency", 1)
    while not output.exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)  # Which Wine delivers as Ctrl-C.
    done = finish(process, 130)["chunks"]
    assert 0 < done < CHUNKS, done
    assert platform.run(*collect, "-o", output, "--resume")["chunks"] == CHUNKS
    here = imatrix.collect(model, text, ctx_size=64, chunks=CHUNKS, threads=1, matmul="kernel")
    gap = largest_distance(imatrix.load(output), here)
    assert gap < 1e-2, gap  # A token that changes its expert moves that one's sums.
    print(f"  collect: interrupted at chunk {done} and resumed, {gap:.0e} from here", flush=True)

    # As on a machine that has only MSVC, and with a model that is larger than memory.
    bare = platform.with_compiler("none")
    assert "there is no none" in bare.run("doctor")["kernel_error"]
    budget = smallest_budget(model, text, ctx_size=64, threads=1)
    streamed = work / "streamed.gguf"
    bare.run(
        "collect", "-m", model, *source, "--chunks", CHUNKS, "--max-memory", budget, "-o", streamed
    )
    gap = largest_distance(imatrix.load(streamed), here)
    assert gap < 1e-2, gap
    print(f"  collect: streamed without a compiler, {gap:.0e} from here", flush=True)

    plain = work / "обычная.gguf"
    refined = work / "更好.gguf"
    quantize = "--type", "Q4_K_M"
    platform.run("quantize", model, *quantize, "--imatrix", output, "-o", plain, "-t", 1)
    platform.run("quantize", model, *quantize, "--refine", *source, "--chunks", 8, "-o", refined)
    found = platform.run("evaluate", model, plain, refined, *source, "--chunks", 2)["models"]
    llama_tools.run(
        llama_tools.tool("llama-quantize"), "--imatrix", output, model, work / "peer.gguf", "Q4_K_M"
    )
    options = {"ctx_size": 64, "chunks": 2, "threads": 1}
    (expected,) = imatrix.evaluate(model, work / "peer.gguf", files=text, **options).models
    assert abs(found[0]["kld"] / expected.kld - 1) < 0.2, (found, expected)
    assert found[1]["kld"] < 1.2 * expected.kld, (found, expected)
    divergences = f"{found[0]['kld']:.4f}, refined {found[1]['kld']:.4f}"
    print(f"  quantize: KLD {divergences}; llama-quantize's here {expected.kld:.4f}", flush=True)


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's & would have it ignored.
    for name in sys.argv[1:] or ["windows", "aarch64"]:
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory(suffix=" é ж") as work:
            try_out({"windows": windows, "aarch64": aarch64}[name](), Path(work))


if __name__ == "__main__":
    main()

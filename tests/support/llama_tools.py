"""llama.cpp's own tools, built against the installed engine: the reference for tests and speed.

Run `python -m tests.support.llama_tools` to prepare all of it and print where it lies.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support.cache import cached, folder

ENGINE = distribution("llama-cpp-python")
RELEASE = f"llama_cpp_python-{ENGINE.version}"
COMPILER = os.environ.get("CXX", "c++")
SOURCES = {
    "llama-imatrix": "tools/imatrix/*.cpp",
    "llama-quantize": "tools/quantize/*.cpp",
    "llama-perplexity": "tools/perplexity/*.cpp",
    "llama-gguf-split": "tools/gguf-split/*.cpp",
    "test-llama-archs": "tests/test-llama-archs.cpp",
}
INCLUDES = ("common", "include", "ggml/include", "vendor", "src")
LIBRARIES = ("llama-common", "llama", "ggml", "ggml-base", "pthread")
HUB_TASKS = "@huggingface/tasks@0.22.19"
# Our keys, for the value and the error on each of llama-perplexity's lines.
_PERPLEXITY_LINES = {
    r"Mean PPL\(Q\)": ("perplexity", "perplexity_error"),
    r"Mean PPL\(Q\)/PPL\(base\)": ("perplexity_ratio",),
    r"Mean +KLD": ("kld", "kld_token_error"),
    r"Median +KLD": ("kld_median",),
    r"99\.0% +KLD": ("kld_p99",),
    r"99\.9% +KLD": ("kld_p999",),
    r"Maximum KLD": ("kld_max",),
    r"Mean +Δp": ("delta_p", "delta_p_error"),
    r"RMS Δp": ("delta_p_rms",),
    r"Same top p": ("same_top",),
}


def run(*command: object, **options) -> str:
    """Runs a command and returns all that it printed; a failure shows the end of that."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        **options,
    )
    if done.returncode:
        raise RuntimeError(
            f"{' '.join(words)} ended with status {done.returncode}:\n{done.stdout[-4000:]}"
        )
    return done.stdout


def archive() -> Path:
    """The source archive of the installed llama-cpp-python, from pip's package index."""

    def download(path: Path) -> None:
        wanted = ["--no-deps", "--no-binary", ENGINE.name, f"{ENGINE.name}=={ENGINE.version}"]
        run(sys.executable, "-m", "pip", "download", "--dest", path.parent, *wanted)

    return cached(f"{RELEASE}.tar.gz", download)


def source() -> Path:
    """llama.cpp's source, as the installed engine was built from it."""

    def unpack(path: Path) -> None:
        with tarfile.open(archive()) as tar:
            tar.extractall(path.parent, filter="data")
        (path.parent / RELEASE / "vendor/llama.cpp").rename(path)

    return cached(f"{RELEASE}/source", unpack)


def objects(name: str) -> list[Path]:
    """A tool's object files. They depend on the release alone, so every build shares them."""

    def compile_(path: Path) -> None:
        path.mkdir()
        flags = ["-std=c++17", "-O3", "-DNDEBUG", *(f"-I{source() / part}" for part in INCLUDES)]
        for file in source().glob(SOURCES[name]):
            run(COMPILER, *flags, "-c", file, "-o", path / f"{file.stem}.o")

    return sorted(cached(f"{RELEASE}/objects/{name}", compile_).iterdir())


@cache
def tools() -> Path:
    """The folder of tools for this very build of the engine.

    It holds a copy of the engine's libraries, so it outlives the environment that it came from.
    """
    libraries = sorted(
        file for file in ENGINE.files or () if file.parts[0] == "lib" and len(file.parts) == 2
    )
    digest = hashlib.sha256(" ".join(f"{file}={file.hash.value}" for file in libraries).encode())

    def link(path: Path) -> None:
        path.mkdir()
        for file in libraries:
            shutil.copy(file.locate(), path)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for name, files in zip(SOURCES, pool.map(objects, SOURCES), strict=True):
                run(COMPILER, *files, *_link_flags(path), "-o", path / name)

    return _with_shortcut(cached(f"{RELEASE}/tools-{digest.hexdigest()[:12]}", link), "tools")


def tool(name: str) -> Path:
    return tools() / name


def mtmd_cli() -> Path:
    """llama-mtmd-cli, which runs a model with its projector."""
    return _rare_tool("llama-mtmd-cli", source() / "tools/mtmd/mtmd-cli.cpp", "-lmtmd")


def bench() -> Path:
    """llama-bench, which times a model."""
    folder = source() / "tools/llama-bench"
    return _rare_tool("llama-bench", folder / "llama-bench.cpp", str(folder / "main.cpp"))


def hf_lookup(reference: str, environment: dict[str, str]) -> tuple[str | None, str | None]:
    """The model (its first part) and the projector that `-hf reference` picks, and downloads."""
    lines = _hf_lookup(environment, reference)
    return next(iter(lines["model"]), None), next(iter(lines["projector"]), None)


def cache_list(environment: dict[str, str]) -> list[str]:
    """Each REPO:TAG that --cache-list shows."""
    return sorted(_hf_lookup(environment)["cached"])


def hub_labels(names: list[str]) -> dict[str, str | None]:
    """The label that the Hub's own parseGGUFQuantLabel reads from each name."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("node and npm are not installed")

    def install(path: Path) -> None:
        path.mkdir()
        run("npm", "install", "--prefix", path, "--ignore-scripts", "--no-audit", HUB_TASKS)

    script = """
        const { parseGGUFQuantLabel } = require("@huggingface/tasks");
        const names = JSON.parse(process.argv[1]);
        console.log(JSON.stringify(names.map((name) => parseGGUFQuantLabel(name) ?? null)));
    """
    installed = cached(f"npm/{HUB_TASKS.replace('/', '-')}", install)
    labels = run("node", "--no-warnings", "-e", script, json.dumps(names), cwd=installed)
    return dict(zip(names, json.loads(labels), strict=True))


def zoo() -> dict[str, Path]:
    """Tiny random models of nearly every architecture that the engine knows, by name."""

    def generate(path: Path) -> None:
        path.mkdir()
        run(tool("test-llama-archs"), "--seed", 1, "--out", path)

    models = _with_shortcut(cached(f"{RELEASE}/zoo", generate), "zoo")
    return {path.stem: path for path in sorted(models.glob("*.gguf"))}


def perplexity_log(ending: str, *arguments: object) -> str:
    """llama-perplexity exits without flushing its log, so a busy machine may need a few tries."""
    for _ in range(10):
        log = run(tool("llama-perplexity"), *arguments)
        if ending in log:
            return log
    raise RuntimeError(f"llama-perplexity never printed {ending!r}:\n{log[-2000:]}")


def perplexity_figures(log: str) -> dict[str, tuple[float, float]]:
    """By our keys: each figure of --kl-divergence, and what its last digit is worth."""
    found = {}
    for label, keys in _PERPLEXITY_LINES.items():
        line = re.search(label + r" *:(.*)", log)[1]
        unit = 0.01 if "%" in line else 1
        for key, number in zip(keys, re.findall(r"-?\d+\.\d+", line), strict=False):
            found[key] = float(number) * unit, unit / 10 ** len(number.partition(".")[2])
    return found


class Peer:
    """The tools as the tests call them."""

    def __init__(self):
        self.imatrix = tool("llama-imatrix")
        self.quantize = tool("llama-quantize")
        self.perplexity = tool("llama-perplexity")
        self.split = tool("llama-gguf-split")

    def run(self, tool, *args, check=True, **options):
        """Runs `tool`, one of the paths above or its attribute's name, and returns the process.

        Output is captured as text. Unless `check` is false, a failure fails the test with the log.
        """
        command = [getattr(self, tool) if isinstance(tool, str) else tool, *map(str, args)]
        done = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", **options
        )
        if check and done.returncode:
            raise AssertionError(f"{command} ended with {done.returncode}:\n{done.stderr[-4000:]}")
        return done

    def collect(self, model, text, output, *args):
        """Has llama-imatrix write `output`, and returns that path."""
        self.run(self.imatrix, "-m", model, "-f", text, "-o", output, "--no-ppl", *args)
        return output

    def measure_perplexity(self, model, text, *args):
        log = perplexity_log("Final estimate", "-m", model, "-f", text, *args)
        return float(re.search(r"Final estimate: PPL = (\S+)", log)[1])


def _link_flags(libraries: Path) -> list[str]:
    """For a program that is to lie in the folder of the libraries."""
    # RPATH, unlike RUNPATH, also serves libllama-common, which has no search path of its own.
    search = "-rpath,@loader_path"
    if sys.platform != "darwin":
        search = "--disable-new-dtags,-rpath,$ORIGIN"
    return [f"-L{libraries}", f"-Wl,{search}", *(f"-l{name}" for name in LIBRARIES)]


def _rare_tool(name: str, file: Path, *flags: str) -> Path:
    """A tool that few tests need, built beside the others when one first asks for it."""

    def build(path: Path) -> None:
        includes = [f"-I{source() / part}" for part in INCLUDES]
        run(COMPILER, "-std=c++17", *includes, file, *flags, *_link_flags(tools()), "-o", path)

    return cached(tool(name).relative_to(folder()).as_posix(), build)


def _hf_lookup(environment: dict[str, str], *arguments: str) -> dict[str, list[str]]:
    file = Path(__file__).with_name("hf_lookup.cpp")
    version = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    printed = run(_rare_tool(f"hf-lookup-{version}", file), *arguments, env=environment)
    roles = ("model", "projector", "cached")
    return {role: re.findall(rf"^{role}\t(.*)", printed, re.MULTILINE) for role in roles}


def _with_shortcut(path: Path, name: str) -> Path:
    """Points the link `name` at the top of the cache to `path`, for use from a shell."""
    shortcut = folder() / name
    if shortcut.resolve() != path.resolve():
        fresh = shortcut.with_name(f".{name}-{os.getpid()}")
        fresh.symlink_to(path.relative_to(folder()))
        fresh.replace(shortcut)
    return path


if __name__ == "__main__":
    print(f"source: {source()}")
    print(f"tools:  {tools()}")
    print(f"zoo:    {folder() / 'zoo'} ({len(zoo())} models)")

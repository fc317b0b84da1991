"""Installs the project as a user would, in a clean environment, and collects from elsewhere.

Usage: python -m scripts.installing [wheel] [sdist] [git] [lowest] [uncompiled] [release]
`lowest` is the wheel with every dependency but the engine at its lower bound, and runs the tests
on those. `uncompiled` follows the README for a machine that has llama.cpp, here conda-forge's.
`release` takes SmolLM2 from the Hub to a finished folder, with llama.cpp's converter and torch.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from pathlib import Path

from tests.support import builds, llama_tools
from tests.support.real_models import REPOSITORIES, prepare

ROOT = Path(__file__).resolve().parent.parent
CONVERTER_NEEDS = ("torch==2.13.0", "transformers", "sentencepiece")


def run(*command: object, cwd: Path, **variables: str) -> str:
    environment = {**os.environ, "IMATRIX_CACHE": str(cwd / "cache"), "PYTHONPATH": ""}
    words = [str(word) for word in command]
    return subprocess.check_output(words, cwd=cwd, env=environment | variables, text=True)


def lower_bounds() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needs = [*project["dependencies"], *extras["parquet"], *extras["ray"]]
    return [need.replace(">=", "==") for need in needs if not need.startswith("llama")]


def try_releasing(command: Path, folder: Path) -> dict[str, bool]:
    repository = REPOSITORIES["smollm2"]
    types = ["--type", "Q4_0", "--type", "Q8_0"]
    arguments = repository, "-o", "release", "--llama-cpp", llama_tools.source(), *types, "--json"
    small = "--chunks", 2, "--test-chunks", 2
    result = json.loads(run(command, "release", *arguments, *small, cwd=folder))
    coarse, fine = result["models"]
    card = (folder / "release/README.md").read_text("utf-8")
    named = folder / "release/SmolLM2-135M-Instruct-Q4_0.gguf"
    return {
        "the files have the Hub's names": named.exists(),
        "both are close to the original, in order": 0 < fine["kld"] < 0.01 < coarse["kld"] < 0.5,
        "the card names the source": f"base_model: {repository}\n" in card,
        "the card has the source's licence": "license: apache-2.0\n" in card,
    }


def try_out(way: str, built: Path, folder: Path) -> None:
    wheel = next(built.glob("*.whl"))
    # The tests' own release of the engine, which pip has compiled already.
    engine = f"llama-cpp-python=={llama_tools.ENGINE.version}"
    variables = {}
    if way == "uncompiled":
        build = builds.conda_llama_cpp(builds.CONDA_NEWEST)
        variables = {"SKBUILD_WHEEL_CMAKE": "false", "IMATRIX_LLAMA_CPP": str(build)}
    requirements = {
        "wheel": [wheel],
        "sdist": [next(built.glob("*.tar.gz"))],
        "git": [f"git+{ROOT.as_uri()}"],
        "lowest": [wheel, *lower_bounds(), "pytest", "hypothesis", "playwright"],
        "release": [wheel, *CONVERTER_NEEDS],
        "uncompiled": ["--no-cache-dir", wheel],
    }[way]
    model = prepare("smollm2-bf16")
    started = time.monotonic()
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    install = sys.executable, "-m", "pip", "--python", python, "install", "-q"
    run(*install, *requirements, engine, cwd=folder, **variables)
    arguments = "collect", "-m", model, "--chunks", 2, "-c", 128, "--json"
    summary = json.loads(run(python.with_name("imatrix"), *arguments, cwd=folder, **variables))
    seconds = time.monotonic() - started
    package = Path(
        run(python, "-c", "import imatrix; print(*imatrix.__path__)", cwd=folder).strip()
    )
    facts = {
        "it runs from the new environment": package.resolve().is_relative_to(folder.resolve()),
        "py.typed is there": (package / "py.typed").exists(),
        "the stub that lists the public names is there": (package / "__init__.pyi").exists(),
        "the kernel compiles": any((folder / "cache").glob("kernel-*")),
        "the built-in corpus gives every entry": summary["entries"] == 210,
        "it gives both chunks": summary["chunks"] == 2,
    }
    if way == "release":
        facts |= try_releasing(python.with_name("imatrix"), folder)
    if untrue := [fact for fact, holds in facts.items() if not holds]:
        sys.exit(f"{way}: it is not so that {untrue[0]}")
    if way == "lowest":
        run(*install, "--no-deps", "--editable", ROOT, cwd=folder)  # As the tests import it.
        subprocess.run(
            [python, "-X", "dev", "-m", "pytest", "--durations=10"], cwd=ROOT, check=True
        )
    print(f"{way}: installed, and collected with the built-in corpus, in {seconds:.0f} s")
    if way == "release":
        print(f"{way}: made a release from the Hub in {time.monotonic() - started - seconds:.0f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as built:
        # The wheel is built from the source archive, so that one lacks nothing either.
        run(sys.executable, "-m", "build", "--quiet", "--outdir", built, ROOT, cwd=Path(built))
        for way in sys.argv[1:] or ["wheel"]:
            with tempfile.TemporaryDirectory() as folder:
                try_out(way, Path(built), Path(folder))


if __name__ == "__main__":
    main()

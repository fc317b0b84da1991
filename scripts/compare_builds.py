"""Runs on other builds of llama.cpp, and compares each with its own llama-imatrix.

Usage: python -m scripts.compare_builds [--model NAME]... BUILD...
A build is a folder as for --llama-cpp, the number of one of conda-forge's, or a version of
llama-cpp-python. Every model is collected on, and the first is also quantized and evaluated.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import imatrix
from imatrix import builds as engines
from scripts.gpu_check import tool
from scripts.zoo import largest_distance
from tests.support import builds, llama_tools
from tests.support.real_models import NAMES, prepare
from tests.support.text import write_text

SIZE, CHUNKS = 128, 2


@dataclass
class Engine:
    environment: dict[str, str]  # Under which our commands run on it.
    tool: Path  # Its llama-imatrix.

    @classmethod
    def named(cls, name: str) -> "Engine":
        if name == llama_tools.ENGINE.version:
            return cls({engines.VARIABLE: ""}, llama_tools.tool("llama-imatrix"))
        if re.fullmatch(r"\d+\.\d+\.\d+", name):
            site = builds.packaged(name)
            path = os.pathsep.join([str(site), *sys.path])
            return cls({engines.VARIABLE: "", "PYTHONPATH": path}, _tool(site / "llama_cpp/lib"))
        folder = builds.conda_llama_cpp(int(name)) if name.isdecimal() else Path(name)
        return cls({engines.VARIABLE: str(folder)}, _tool(folder))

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
        shared = "-m", model, "-f", text, "-c", SIZE, "--chunks", CHUNKS, "-t", 1
        ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
        self.command("collect", *shared, "--matmul", "ggml", "-o", ours)
        llama_tools.run(self.tool, *shared, "-b", SIZE, "--no-ppl", "-o", theirs)
        return largest_distance(imatrix.load(ours), imatrix.load(theirs))

    def divergences(self, model: Path, text: Path, folder: Path) -> list[float]:
        """Of Q4_0 from the imatrix in `folder`, and refined."""
        plain, refined = folder / "plain.gguf", folder / "refined.gguf"
        quantize = "quantize", model, "--type", "Q4_0", "-t", 1
        chunks = "-f", text, "-c", SIZE, "--chunks", CHUNKS
        self.command(*quantize, "--imatrix", folder / "ours.gguf", "-o", plain)
        self.command(*quantize, "--refine", *chunks, "-o", refined)
        scores = self.command("evaluate", model, plain, refined, *chunks, "-t", 1)
        return [each["kld"] for each in scores["models"]]


def _tool(build: Path) -> Path:
    return tool(engines.find(build), "llama-imatrix")


def try_out(engine: Engine, model: Path, quantizing: bool) -> tuple[bool, str]:
    """Whether all is well, and what was found."""
    with tempfile.TemporaryDirectory() as scratch:
        trial = model, write_text(Path(scratch, "text"), 8000), Path(scratch)
        found = []
        try:
            gap = engine.distance_from_tool(*trial)
            found.append(f"{gap:.0e} from its llama-imatrix")
            if not quantizing:
                return gap < 1e-4, found[0]
            plain, refined = engine.divergences(*trial)
        except RuntimeError as error:
            return False, "; ".join([*found, str(error)])
    # The text is the one that was calibrated on, so refining must gain.
    return gap < 1e-4 and 0 < refined < plain, f"{found[0]}; KLD {plain:.3f}, refined {refined:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+")
    parser.add_argument("--model", action="append", choices=NAMES)
    arguments = parser.parse_args()
    names, failed = arguments.model or ["smollm2-bf16", "granite-bf16"], False
    for given in arguments.builds:
        engine = Engine.named(given)
        for name in names:
            well, found = try_out(engine, prepare(name), name == names[0])
            print(f"{given}, {name}: {found}", flush=True)
            failed |= not well
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""Runs on other builds of llama.cpp, and compares each with its own llama-imatrix.

Usage: python -m scripts.compare_builds [--model NAME]... BUILD...
A build is a folder as for --llama-cpp, the number of one of conda-forge's, or a version of
llama-cpp-python. Every model is collected on, and the first is also quantized and evaluated.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support.builds import Engine
from tests.support.real_models import NAMES, prepare
from tests.support.text import write_text

TOLERANCE = 1e-4


def divergences(engine: Engine, model: Path, text: Path, folder: Path) -> list[float]:
    """Of Q4_0 from the imatrix in `folder`, and refined."""
    plain = folder / "plain.gguf"
    refined = folder / "refined.gguf"
    quantize = ["quantize", model, "--type", "Q4_0", "-t", 1]
    chunks = ["-f", text, "-c", 128, "--chunks", 2]
    engine.command(*quantize, "--imatrix", folder / "ours.gguf", "-o", plain)
    engine.command(*quantize, "--refine", *chunks, "-o", refined)
    scores = engine.command("evaluate", model, plain, refined, *chunks, "-t", 1)
    return [each["kld"] for each in scores["models"]]


def try_out(engine: Engine, model: Path, quantizing: bool) -> tuple[bool, str]:
    """Whether all is well, and what was found."""
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        text = write_text(folder / "text", 8000)
        try:
            gap = engine.distance_from_tool(model, text, folder)
            well = gap < TOLERANCE
            found.append(f"{gap:.0e} from its llama-imatrix")
            if quantizing:
                plain, refined = divergences(engine, model, text, folder)
                # The text is the one that was calibrated on, so refining must gain.
                well &= 0 < refined < plain
                found.append(f"KLD {plain:.3f}, refined {refined:.3f}")
        except RuntimeError as error:
            well = False
            found.append(str(error))
    return well, "; ".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+")
    parser.add_argument("--model", action="append", choices=NAMES)
    arguments = parser.parse_args()
    names = arguments.model or ["smollm2-bf16", "granite-bf16"]
    failed = False
    for given in arguments.builds:
        engine = Engine.named(given)
        for name in names:
            well, found = try_out(engine, prepare(name), name == names[0])
            print(f"{given}, {name}: {found}", flush=True)
            failed |= not well
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""Collects an importance matrix for SmolLM2, quantizes with and without it, and compares both."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from scripts.models import prepare

# SmolLM2's rows do not divide into the blocks of 256 that K-quants need.
TYPE = "IQ4_NL"


def step(title: str, *args: object) -> None:
    words = ["imatrix", *map(str, args)]
    print(f"\n# {title}\n$ {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", *words]).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--chunks", type=int, default=24, help="chunks to collect on (%(default)s)")
    chunks = parser.parse_args().chunks

    model = prepare("smollm2-bf16")
    out = Path("out")
    out.mkdir(exist_ok=True)
    matrix = out / "smollm2.imatrix.gguf"
    plain, guided = out / f"smollm2-{TYPE}-plain.gguf", out / f"smollm2-{TYPE}-imatrix.gguf"
    quantize = ["quantize", model, "--type", TYPE]

    step("Collect on the built-in corpus", "collect", "-m", model, "--chunks", chunks, "-o", matrix)
    step("Quantize without the importance matrix", *quantize, "-o", plain)
    step("Quantize with it", *quantize, "--imatrix", matrix, "-o", guided)
    step(
        "Measure how far each is from the original on other text: a lower divergence is better",
        *["evaluate", model, plain, guided, "-f", Path("data/evaluation.txt"), "--chunks", 4],
    )


if __name__ == "__main__":
    main()

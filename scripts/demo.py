"""Collects an importance matrix for SmolLM2, quantizes it three ways, and compares them.

It ends with a small release: a folder of two types with their model card.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.real_models import prepare

# SmolLM2's rows do not divide into the blocks of 256 that K-quants need.
TYPE = "IQ4_NL"


def step(title: str, *args: object) -> None:
    words = ["imatrix", *map(str, args)]
    print(f"\n# {title}\n$ {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", *words]).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--chunks", type=int, default=16, help="chunks to collect on (%(default)s)")
    chunks = parser.parse_args().chunks

    model = prepare("smollm2-bf16")
    out = Path("out")
    out.mkdir(exist_ok=True)
    matrix = out / "smollm2.imatrix.gguf"
    made = [out / f"smollm2-{TYPE}-{way}.gguf" for way in ("plain", "imatrix", "refined")]
    quantize = ["quantize", model, "--type", TYPE]

    step("Collect on the built-in corpus", "collect", "-m", model, "--chunks", chunks, "-o", matrix)
    step("Quantize without the importance matrix", *quantize, "-o", made[0])
    step("Quantize with it", *quantize, "--imatrix", matrix, "-o", made[1])
    step("Refine on the same text", *quantize, "--refine", "--chunks", chunks, "-o", made[2])
    step(
        "Measure how far each is from the original on other text: a lower divergence is better",
        *["evaluate", model, *made, "-f", Path("data/evaluation.txt"), "--chunks", 4],
    )
    step(
        "Do the whole job in one command, here with the importance matrix that is there already",
        *["release", model, "-o", out / "release", "--type", TYPE, "--type", "Q8_0"],
        *["--imatrix", matrix, "--test-chunks", 2],
    )


if __name__ == "__main__":
    main()

"""Twelve types in one run of `imatrix quantize`, against twelve runs of llama-quantize.

    python -m scripts.benchmark_quantizing [MODEL] [--imatrix FILE] [--threads N]

MODEL is a GGUF file, or a name of tests.support.real_models.
Without --imatrix, one is collected first. Prints
a table, and ends with status 1 if a tensor differs or the target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from imatrix.store.outputs import scratch_folder
from imatrix.workers.machine import Machine
from scripts.compare_quantizing import equal_tensors, ours, theirs, timed
from tests.support.real_models import NAMES, prepare

LADDER = (
    "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "Q4_0",
    "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0",
)  # fmt: skip
TARGET = 3


def compare(model, matrix, threads, folder):
    with model.open("rb") as file:  # Into the page cache, for both sides alike.
        while file.read(1 << 24):
            pass
    types = [f"--type={kind}" for kind in LADDER]
    arguments = model, "-o", folder / "ours", "--imatrix", matrix, "-t", threads, *types
    result, our_seconds = timed(ours, "quantize", *arguments)

    print("| Type | llama-quantize, s | Equal tensors |\n|---|---:|---:|")
    their_seconds, same, output = 0, True, folder / "theirs.gguf"
    for kind, made in zip(LADDER, result["models"], strict=True):
        arguments = "--imatrix", matrix, model, output, kind, threads
        _, seconds = timed(theirs, "llama-quantize", *arguments)
        equal, total = equal_tensors(made["output"], output)
        output.unlink()
        their_seconds, same = their_seconds + seconds, same and equal == total
        print(f"| {kind} | {seconds:.1f} | {equal} of {total} |", flush=True)
    ratio = their_seconds / our_seconds
    print(
        f"\nWith {threads} threads, llama-quantize took {their_seconds:.1f} s in all and imatrix "
        f"{our_seconds:.1f} s: {ratio:.2f} times as fast."
    )
    return same and ratio >= TARGET


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="granite4-bf16")
    parser.add_argument("--imatrix", type=Path)
    parser.add_argument("--threads", type=int, default=Machine.here().cores)
    given = parser.parse_args()
    model = prepare(given.model) if given.model in NAMES else Path(given.model)
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as name:
        matrix = given.imatrix or Path(name, "imatrix.gguf")
        if not given.imatrix:
            ours("collect", "-m", model, "--chunks", 2, "-o", matrix)
        sys.exit(0 if compare(model, matrix, given.threads, Path(name)) else 1)


if __name__ == "__main__":
    main()

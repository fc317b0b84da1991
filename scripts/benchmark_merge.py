"""Merges twenty imatrices of 100 MB with imatrix and with llama-imatrix.

    python -m scripts.benchmark_merge [--files 20] [--repeats 3]

The files have the shapes of a model with 128 experts, and lie in a temporary folder.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from imatrix.matrix import Entry, Imatrix
from imatrix.tools.compare import compare
from scripts.measure import measure
from tests.support import llama_tools

LAYERS = 20
SHAPES = {
    "attn_q": (1, 2048),
    "attn_k": (1, 2048),
    "attn_v": (1, 2048),
    "attn_output": (1, 4096),
    "ffn_gate_exps": (128, 2048),
    "ffn_up_exps": (128, 2048),
    "ffn_down_exps": (128, 768),
}


def write_inputs(folder: Path, count: int) -> list[Path]:
    random = np.random.default_rng(0)
    matrix = Imatrix(chunk_count=100, chunk_size=512)
    for layer in range(LAYERS):
        for kind, shape in SHAPES.items():
            counts = random.integers(1, 51_200, shape[0])
            x = random.standard_normal(shape)
            sums = (x * x + 1) * counts[:, None], x * counts[:, None]
            matrix.entries[f"blk.{layer}.{kind}.weight"] = Entry(*sums, counts)
    paths = [folder / f"{index}.gguf" for index in range(count)]
    for path in paths:
        for entry in matrix.values():
            entry.squares *= random.uniform(1, 1.1, entry.columns)
        matrix.datasets = [path.stem]
        matrix.save(path)
    return paths


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = write_inputs(folder, options.files)
        ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
        inputs = [word for path in paths for word in ("--in-file", path)]
        commands = {
            "imatrix": [sys.executable, "-m", "imatrix", "merge", *paths, "-o", ours],
            "llama-imatrix": [
                llama_tools.tool("llama-imatrix"),
                "-m",
                "none",
                *inputs,
                "-o",
                theirs,
            ],
        }
        rounds = [[measure(c) for c in commands.values()] for _ in range(options.repeats)]
        print(f"{len(paths)} files of {paths[0].stat().st_size / 1e6:.0f} MB")
        seconds = []
        for tool, runs in zip(commands, zip(*rounds, strict=True), strict=True):
            seconds.append(statistics.median(run.seconds for run in runs))
            peak = max(run.peak_bytes or 0 for run in runs)
            print(f"{tool}: {seconds[-1]:.2f} s" + (f", {peak / 1e6:.0f} MB" if peak else ""))
        distance = compare(ours, theirs).max_distance
    print(f"time ratio {seconds[0] / seconds[1]:.2f}; largest distance {distance:.1e}")
    return 0 if distance < 1e-6 else 1


if __name__ == "__main__":
    sys.exit(main())

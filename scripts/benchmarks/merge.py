"""Times `imatrix merge` against `llama-imatrix --in-file`, on the imatrices of 128 experts."""

import argparse
from pathlib import Path

import numpy as np

from imatrix import Entry, Imatrix
from scripts.benchmarks import harness
from scripts.benchmarks.collect import OUTPUT, PEER, add_distances
from scripts.benchmarks.harness import Bench, positive
from tests.support import llama_tools

SHAPES = {
    "attn_q": (1, 2048),
    "attn_k": (1, 2048),
    "attn_v": (1, 2048),
    "attn_output": (1, 4096),
    "ffn_gate_exps": (128, 2048),
    "ffn_up_exps": (128, 2048),
    "ffn_down_exps": (128, 768),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--files", type=positive, default=20, help="(%(default)s)")
    parser.add_argument("--layers", type=positive, default=20, help="of 5 MB each (%(default)s)")
    harness.add_race_arguments(parser, peer=True)


def run(bench: Bench, options: argparse.Namespace) -> None:
    paths = write_inputs(bench.scratch, options.files, options.layers)
    bench.warm_up("merge", *paths[:2], "-o", OUTPUT)
    contenders = bench.each_tree("merge", *paths, "-o", OUTPUT)
    if not options.no_peer:
        inputs = [word for path in paths for word in ("--in-file", path)]
        contenders[PEER] = [[llama_tools.tool(PEER), "-m", "none", *inputs, "-o", OUTPUT]]
    case = f"{len(paths)} files of {paths[0].stat().st_size / 1e6:.0f} MB"
    add_distances(bench, bench.race(case, contenders), most=1e-6)


def write_inputs(folder: Path, count: int, layers: int) -> list[Path]:
    random = np.random.default_rng(0)
    matrix = Imatrix(chunk_count=100, chunk_size=512)
    for layer in range(layers):
        for kind, shape in SHAPES.items():
            counts = random.integers(1, 51_200, shape[0])
            means = random.standard_normal(shape)
            squares = (means * means + 1) * counts[:, None]
            entry = Entry(squares, means * counts[:, None], counts)
            matrix.entries[f"blk.{layer}.{kind}.weight"] = entry
    paths = [folder / f"{index}.gguf" for index in range(count)]
    for path in paths:
        for entry in matrix.values():
            entry.squares *= random.uniform(1, 1.1, entry.columns)
        matrix.datasets = [path.stem]
        matrix.save(path)
    return paths

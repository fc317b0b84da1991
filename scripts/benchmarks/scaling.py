"""Times each stage on a random model, and on ten times its layers, its experts or the text."""

import argparse

from scripts.benchmarks import harness
from scripts.benchmarks.harness import Bench
from tests.support import random_models

SMALL = {"layers": 12, "experts": 4, "chunks": 2}
CHUNK_SIZE = 128
JOBS = {
    "collect": ["collect", "-o", "imatrix.gguf", "-m"],
    "refine": ["quantize", "-o", "model.gguf", "--type", "Q4_0", "--refine"],
    "measure": ["plan", "-o", "recipe.txt", "--size", "8bpw", "--no-check"],
    "evaluate": ["evaluate", "--save-base", "base"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stages", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--width", type=harness.positive, default=128, help="(%(default)s)")
    parser.set_defaults(text=None)
    harness.add_race_arguments(parser)


def run(bench: Bench, options: argparse.Namespace) -> None:
    text = bench.text(10 * SMALL["chunks"] * CHUNK_SIZE)
    cases = {"small": SMALL} | {f"10 × {name}": SMALL | {name: 10 * n} for name, n in SMALL.items()}
    arguments = {}
    for number, (case, sizes) in enumerate(cases.items()):
        shape = {"layers": sizes["layers"], "experts": sizes["experts"], "width": options.width}
        model = random_models.moe(bench.scratch / f"{number}.gguf", weight_type="BF16", **shape)
        arguments[case] = [model, "-f", text, "-c", CHUNK_SIZE, "--chunks", sizes["chunks"]]
    for stage in options.stages:
        bench.warm_up(*JOBS[stage], *arguments["small"])
        small = {}
        for case, words in arguments.items():
            results = bench.race(f"{stage}, {case}", bench.each_tree(*JOBS[stage], *words))
            small = small or {name: result.row["seconds"] for name, result in results.items()}
            for name, result in results.items():
                result.row["growth"] = result.row["seconds"] / small[name]

"""The divergence of `quantize --size`, against the stock mixture of that size.

A plan is `free`, or `fixed` at the stock types of the embeddings and the head, or `refined`. The
embeddings are much of a small model, so `fixed` shows what to expect from a large one.
"""

import argparse
import re

import gguf

from scripts.benchmarks import gains, models
from scripts.benchmarks.harness import Bench

PLANS = "free", "fixed", "refined"
MEASURED_CHUNKS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16", "granite-bf16"])
    gains.add_arguments(parser, ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M"], chunks=16)
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=PLANS)


def run(bench: Bench, options: argparse.Namespace) -> None:
    for name in options.models:
        comparison = gains.Comparison(bench, name)
        for kind in options.types:
            compare(bench, comparison, kind)
    gains.add_means(bench)


def compare(bench: Bench, comparison: gains.Comparison, kind: str) -> None:
    stock = comparison.stock(kind)
    pins = [
        f"--tensor-type=^{re.escape(tensor.name)}$={tensor.tensor_type.name}"
        for tensor in gguf.GGUFReader(stock).tensors
        if tensor.name in gains.ENDS
    ]
    ways = {
        "free": ["--imatrix", comparison.matrix],
        "fixed": ["--imatrix", comparison.matrix, *pins],
        "refined": ["--refine", *comparison.calibration],
    }
    measuring = ["--size", "8bpw", "-o", "recipe.txt", "--sensitivities", "measured.json"]
    measuring += ["--no-check", *comparison.text, "--chunks", MEASURED_CHUNKS]
    planned = {}
    for tree in bench.trees:
        measured = comparison.made(tree, "plan", *measuring) / "measured.json"
        job = ["--size", kind, "--sensitivities", measured, "--no-check"]
        for way in bench.options.plans:
            model = comparison.quantized(tree, *job, *ways[way])
            fits = model.stat().st_size <= stock.stat().st_size
            bench.require(fits, f"the {way} plan of {tree.name} is larger than {kind}")
            planned[f"{tree.name}, {way}"] = model
    comparison.judge(kind, stock, planned)

"""The divergence of `--refine`, against the best that llama.cpp's tools do with the same text.

The output head has the same type on both sides: Q6_K, or Q8_0 where its rows do not fit that.
"""

import argparse

from scripts.benchmarks import gains, models
from scripts.benchmarks.harness import Bench


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16", "smollm2-bf16", "granite-bf16"])
    gains.add_arguments(parser, ["Q2_K", "Q3_K_M", "Q4_K_M"], chunks=32)


def run(bench: Bench, options: argparse.Namespace) -> None:
    for name in options.models:
        comparison = gains.Comparison(bench, name)
        head = "q8_0" if comparison.ends[0].shape[0] % 256 else "q6_k"
        ends = ["--token-embedding-type", head, "--output-tensor-type", head]
        for kind in options.types:
            job = ["--type", kind, *ends, "--refine", *comparison.calibration]
            refined = {tree.name: comparison.quantized(tree, *job) for tree in bench.trees}
            comparison.judge(kind, comparison.stock(kind, *ends), refined)
    gains.add_means(bench)

"""Times `imatrix plan` as it measures a model's sensitivities, without its check."""

import argparse

from scripts.benchmarks import harness, models
from scripts.benchmarks.harness import Bench


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16"])
    harness.add_text_arguments(parser, chunks=4)
    harness.add_race_arguments(parser)


def run(bench: Bench, options: argparse.Namespace) -> None:
    job = ["plan", "-o", "recipe.txt", "--size", "8bpw", "--no-check"]
    job += ["-f", bench.text(options.chunks * options.ctx_size), "-c", options.ctx_size]
    tiny = models.find("dense", bench.scratch)
    bench.warm_up(*job, tiny, "--chunks", 1, "--only-types", "Q4_K,Q8_0")
    for name in options.models:
        model = models.find(name, bench.scratch)
        contenders = bench.each_tree(*job, model, "--chunks", options.chunks)
        case = f"{name}, {options.chunks} × {options.ctx_size}"
        for result in bench.race(case, contenders).values():
            result.row["predicted_kld"] = result.summary()["predicted_kld"]

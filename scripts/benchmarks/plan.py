"""Times `imatrix plan` as it measures a model's sensitivities, without its check."""

import argparse

import imatrix
from scripts.benchmarks import harness, judge, models
from scripts.benchmarks.harness import Bench


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16"])
    harness.add_text_arguments(parser, chunks=4)
    parser.add_argument("--size", default="4.5bpw", help="of the file that is judged (%(default)s)")
    harness.add_race_arguments(parser)
    judge.add_argument(parser)


def run(bench: Bench, options: argparse.Namespace) -> None:
    text = bench.text(options.chunks * options.ctx_size)
    job = ["plan", "-o", "recipe.txt", "--no-check", "--sensitivities", "measured.json", "-f", text]
    tiny = models.find("dense", bench.scratch)
    bench.warm_up(*job, tiny, "--size", "8bpw", "-c", 64, "--chunks", 1)
    job += ["--size", options.size, "-c", options.ctx_size, "--chunks", options.chunks]
    for name in options.models:
        model = models.find(name, bench.scratch)
        case = f"{name}, {options.chunks} × {options.ctx_size}"
        results = bench.race(case, bench.each_tree(*job, model))
        if not options.on:
            continue
        # One planner and one imatrix for both, so that only the measurements differ.
        matrix = imatrix.collect(model, text, chunks=options.chunks, process_output=True)
        files = {}
        for tree, result in results.items():
            given = {"sensitivities": result.folder / "measured.json", "imatrix": matrix}
            output = result.folder / "model.gguf"
            files[tree] = imatrix.quantize(
                model, output, size=options.size, check=False, **given
            ).outputs
        judge.compare(bench, model, [f"{name}, {options.size}"], files)

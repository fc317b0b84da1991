"""The speed and divergence of `--as-fast-as`, against that stock mixture and a plan without it.

llama-bench times the files in turns. The types are timed anew in each run, so that a busy
machine's figures are not kept. All that is slow is kept.
"""

import argparse
import json
from pathlib import Path
from statistics import median

import imatrix
from scripts.benchmarks import gains, harness, models
from scripts.benchmarks.harness import Bench
from scripts.benchmarks.measure import measure
from scripts.benchmarks.steps import step
from tests.support import llama_tools

MEASURED = {"chunks": 2, "ctx_size": 256}
LEAST_SPEED = 0.95


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16"])
    harness.add_text_arguments(parser, chunks=4)
    add = parser.add_argument
    add("--on", type=harness.existing_file, required=True, help="a text to judge on")
    add("--judged", type=gains.judged, default=8, help="chunks of it (%(default)s)")
    add("--types", nargs="+", default=["Q4_K_M"], metavar="TYPE", help="(Q4_K_M)")
    add("--rounds", type=harness.positive, default=7, help="timings of each file (%(default)s)")
    add("--tokens", type=harness.positive, default=32, help="generated in each (%(default)s)")


def run(bench: Bench, options: argparse.Namespace) -> None:
    for name in options.models:
        comparison = gains.Comparison(bench, name)
        measured = sensitivities(bench, comparison.model)
        for kind in options.types:
            compare(bench, comparison, measured, kind)


def sensitivities(bench: Bench, model: Path) -> Path:
    def make(path: Path) -> None:
        options = {"check": False, "threads": bench.threads, **MEASURED}
        imatrix.plan(model, None, "8bpw", sensitivities=path, **options)

    return step("sensitivities.json", make, model, MEASURED)


def compare(bench: Bench, comparison: gains.Comparison, measured: Path, kind: str) -> None:
    stock = comparison.stock(kind)
    files = {}
    expected = {}
    for name, wish in {"--as-fast-as": ["--as-fast-as", kind], "--size": []}.items():
        recipe = bench.scratch / f"recipe{name}.txt"
        job = ["--size", kind, *wish, "--sensitivities", measured, "-t", bench.threads]
        command = bench.trees[0].imatrix("plan", comparison.model, *job, "-o", recipe)
        cache = f"IMATRIX_CACHE={bench.scratch / 'cache'}"
        plan = json.loads(measure(["env", cache, *command]).printed)
        expected[name] = plan["speed"]["ratio"]
        # By its text, since a step would remember this path's first content.
        kept = step("recipe.txt", recipe.replace, recipe.read_text())
        files[name] = comparison.stock(plan["type"], "--tensor-type-file", kept)

    ratios = speeds(bench, stock, files)
    for name, file in files.items():
        share, error = comparison.share(gains.Text(bench.options.on), file, stock)
        row: harness.Row = {"case": f"{comparison.name}, {kind}", "contender": name}
        row |= {"change": share - 1, "error": error}
        bench.rows.append(row)
        row |= {"expected_speed": expected[name], "speed": median(ratios[name])}
        row["ratio_range"] = (min(ratios[name]), max(ratios[name]))
        if name == "--as-fast-as":
            row["keeps_up"] = row["speed"] >= LEAST_SPEED
            bench.require(row["change"] < 0, f"the plan as fast as {kind} gains nothing on it")


def speeds(bench: Bench, stock: Path, files: dict[str, Path]) -> dict[str, list[float]]:
    """For each file, its tokens per second over those of the stock file in the same round."""
    ratios: dict[str, list[float]] = {name: [] for name in files}
    order = [stock, *files.values()]
    for _ in range(bench.options.rounds):
        found = {path: generated(bench, path) for path in order}
        for name, path in files.items():
            ratios[name].append(found[path] / found[stock])
        order.reverse()
    return ratios


def generated(bench: Bench, model: Path) -> float:
    job = ["-m", model, "-p", 0, "-n", bench.options.tokens, "-r", 2, "-t", bench.threads]
    [found] = json.loads(measure([llama_tools.bench(), *job, "-o", "json"]).printed)
    return max(found["samples_ts"])

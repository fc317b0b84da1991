"""Holds the time that a release estimates for each step against the time that the step takes.

The release has three standard files, two refined ones and a planned one. `estimate_ratio` is the
estimate over the truth, and should lie between 0.67 and 1.5 on a quiet machine.
"""

import argparse
import json

from scripts.benchmarks import harness, models
from scripts.benchmarks.harness import Bench
from scripts.benchmarks.measure import measure

FILES = """
file = [
    { type = "IQ3_M" },
    { type = "Q4_K_M" },
    { type = "Q8_0" },
    { type = "Q4_0", refine = true },
    { type = "Q4_K_M", refine = true },
    { size = "6bpw" },
]
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["smollm2-bf16"])
    harness.add_text_arguments(parser, chunks=3)
    parser.add_argument("--test-chunks", type=harness.positive, default=2, help="(%(default)s)")
    parser.add_argument("--config", type=harness.existing_file, help="other files to release")


def run(bench: Bench, options: argparse.Namespace) -> None:
    config = options.config
    if not config:
        config = bench.scratch / "release.toml"
        config.write_text(FILES)
    job = ["--config", config, "-t", bench.threads, "-c", options.ctx_size]
    job += ["-f", bench.text(options.chunks * options.ctx_size), "--chunks", options.chunks]
    job += ["--test-chunks", options.test_chunks]
    for number, name in enumerate(options.models):
        model = models.find(name, bench.scratch)
        release = ["release", model, "-o", bench.scratch / f"release-{number}", *job]
        dry = measure(bench.trees[0].imatrix(*release, "--dry-run"), bench.scratch)
        real = measure(bench.trees[0].imatrix(*release), bench.scratch)
        estimates = json.loads(dry.printed)["estimated_seconds"]
        truths = json.loads(real.printed)["step_seconds"]
        bench.require(estimates.keys() == truths.keys(), f"{name} took other steps than foreseen")
        times = {step: (estimates.get(step, 0.0), truth) for step, truth in truths.items()}
        times["the whole command"] = sum(estimates.values()), real.seconds
        for step, (estimate, truth) in times.items():
            row = {"case": name, "step": step, "estimated": estimate, "seconds": truth}
            bench.rows.append(row | {"estimate_ratio": estimate / truth})
        bench.rows.append({"case": name, "step": "the dry run", "seconds": dry.seconds})

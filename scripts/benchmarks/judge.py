"""Shows that a faster checkout makes files that are as good."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import imatrix
from scripts.benchmarks import harness
from scripts.benchmarks.harness import OURS, Bench

_SIZE = 256


def add_argument(parser: argparse.ArgumentParser) -> None:
    words = "a text on which to compare the files with those of --against"
    parser.add_argument("--on", type=harness.existing_file, help=words)


def compare(
    bench: Bench, base: Path, cases: Sequence[str], files: Mapping[str, Sequence[Path]]
) -> None:
    """`files` has one for each case, by tree. The error is that of the paired difference."""
    if not (bench.options.on and bench.options.against):
        return
    saved = bench.scratch / f"{base.name}.base"
    imatrix.evaluate(base, files=bench.options.on, ctx_size=_SIZE, save_base=saved)
    other = str(bench.options.against)
    for case, theirs, ours in zip(cases, files[other], files[OURS], strict=True):
        result = imatrix.evaluate(saved, theirs, ours)
        before, after = (model.kld for model in result.models)
        error = next((each.kld_error or 0 for each in result.differences), 0)
        row = {"case": case, "contender": OURS, "kld": after, "kld_against": before}
        bench.rows.append(row | {"change": after / before - 1, "error": error / before})

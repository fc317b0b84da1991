"""Compares imatrix with llama.cpp's tools on the same engine, or with another checkout of itself.

The status is 1 if a result is wrong. A time never fails a run, since times vary.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from scripts.benchmarks import (
    activations,
    collect,
    estimate,
    evaluate,
    images,
    merge,
    plan,
    plan_speed,
    quantize,
    refine,
    report,
    same,
    scaling,
    scoreboard,
    streaming,
    text,
)
from scripts.benchmarks.harness import Bench, checkout, positive
from tests.support import cache

# Each has `add_arguments(parser)` and `run(bench, options)`, and its docstring is its help.
BENCHMARKS = {
    "collect": collect,
    "activations": activations,
    "streaming": streaming,
    "text": text,
    "merge": merge,
    "quantize": quantize,
    "refine": refine,
    "plan": plan,
    "evaluate": evaluate,
    "estimate": estimate,
    "scoreboard": scoreboard,
    "plan-speed": plan_speed,
    "scaling": scaling,
    "images": images,
    "same": same,
}


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    names = parser.add_subparsers(dest="name", metavar="NAME", required=True)
    for name, module in BENCHMARKS.items():
        each = names.add_parser(name, help=module.__doc__.splitlines()[0])
        each.description = module.__doc__
        module.add_arguments(each)
        each.add_argument(
            "--against",
            type=checkout,
            metavar="CHECKOUT",
            required=module is same,
            help="another source tree of imatrix, to run in this environment as a contender",
        )
        each.add_argument("-t", "--threads", type=positive, help="(all cores)")
        each.add_argument("--json", action="store_true", help="print JSON in place of the table")
    return parser.parse_args(words)


def main(words: list[str]) -> int:
    options = parse(words)
    # The usual temporary folder is often memory, and the models are large.
    cache.folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=cache.folder()) as scratch:
        bench = Bench(options, Path(scratch))
        try:
            BENCHMARKS[options.name].run(bench, options)
        except RuntimeError as error:  # The rows that are finished may have taken hours.
            bench.failures.append(str(error))
    print(report.as_json(bench) if options.json else report.as_table(bench))
    for failure in bench.failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

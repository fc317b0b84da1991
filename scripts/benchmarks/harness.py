"""Contenders take turns at one job, and are compared by their medians within the run.

A contender is a list of commands. Ours are imatrix's command line, so any checkout can take part.
"""

import argparse
import json
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from scripts.benchmarks import machine
from scripts.benchmarks.measure import Command, Measurement, measure
from tests.support.text import write_text

OURS = "imatrix"
CHARACTERS_PER_TOKEN = 6  # More than any of the models needs.

Row = dict[str, Any]


@dataclass(frozen=True)
class Tree:
    """A source tree of imatrix, which runs with this environment's Python and dependencies."""

    name: str
    root: Path

    def python(self, *arguments: object) -> Command:
        # An installed package has its bytecode, so no run but the first should compile it.
        variables = "PYTHONDONTWRITEBYTECODE=", f"PYTHONPATH={self.root}"
        # Without -P, an imatrix in the current folder would come first.
        return ["env", *variables, sys.executable, "-P", *arguments]

    def imatrix(self, *arguments: object) -> Command:
        return self.python("-m", "imatrix", *arguments, "--json")


@dataclass
class Result:
    """What one contender did. The files of its last round are in `folder` until the next race."""

    folder: Path
    row: Row
    rounds: list[list[Measurement]] = field(default_factory=list)

    def summary(self) -> Any:
        """What an imatrix command printed."""
        return json.loads(self.rounds[-1][-1].printed)

    def figures(self) -> list[dict[str, float]]:
        """For each round, over all of the contender's commands."""
        return [
            {
                "seconds": sum(run.seconds for run in runs),
                "core_seconds": sum(run.core_seconds for run in runs),
                "peak_mb": max(run.peak_bytes for run in runs) / 1e6,
                "private_mb": max(run.private_bytes for run in runs) / 1e6,
            }
            for runs in self.rounds
        ]


class Bench:
    """One run of a benchmark: its trees, its temporary folder, and what it has found."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.trees = [Tree(OURS, Path(__file__).resolve().parents[2])]
        if options.against:
            self.trees.append(Tree(str(options.against), options.against))
        self.threads = options.threads or machine.cores()
        self.busy = machine.busy()
        self.rows: list[Row] = []
        self.failures: list[str] = []

    def require(self, condition: bool, failure: str) -> None:
        if not condition:
            self.failures.append(failure)

    def text(self, tokens: int) -> Path:
        """The --text, or plain text of at least that length, so that all sides get the same."""
        if self.options.text:
            return self.options.text
        return write_text(self.scratch / "text.txt", tokens * CHARACTERS_PER_TOKEN)

    def each_tree(self, *arguments: object) -> dict[str, list[Command]]:
        """One imatrix command as a contender for each tree, with the user's options added."""
        words = [*arguments, *self.options.ours]
        if self.options.threads and arguments[0] != "merge":
            words += ["-t", self.options.threads]
        return {tree.name: [tree.imatrix(*words)] for tree in self.trees}

    def warm_up(self, *arguments: object) -> None:
        """A first run compiles kernels and times them, which is done only once for a machine."""
        for [command] in self.each_tree(*arguments).values():
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                measure(command, Path(folder))

    def race(self, case: str, contenders: Mapping[str, Sequence[Command]]) -> dict[str, Result]:
        """Adds a row for each contender. Each run begins in an empty folder of its own."""
        results = {}
        for place, name in enumerate(contenders):
            row = {"case": case, "contender": name}
            results[name] = Result(self.scratch / f"contender-{place}", row)
        order = list(contenders)
        for number in range(1, self.options.rounds + 1):
            for name in order:
                result = results[name]
                shutil.rmtree(result.folder, ignore_errors=True)
                result.folder.mkdir()
                runs = [measure(command, result.folder) for command in contenders[name]]
                result.rounds.append(runs)
                say(f"{case}, round {number}, {name}: {sum(run.seconds for run in runs):.1f} s")
            order.reverse()  # Lest a machine that slows down always favour the first.
        for result in results.values():
            result.row |= summarize(result.figures(), results[OURS].figures())
            self.rows.append(result.row)
        return results


def summarize(rounds: list[dict[str, float]], ours: list[dict[str, float]]) -> Row:
    """Medians. `time_ratio` is over our time in the same round, so above 1 we are faster."""
    ratios = [each["seconds"] / our["seconds"] for each, our in zip(rounds, ours, strict=True)]
    row: Row = {key: median(each[key] for each in rounds) for key in rounds[0]}
    row["time_ratio"] = median(ratios)
    row["ratio_range"] = (min(ratios), max(ratios))
    row["rounds"] = rounds
    return row


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def add_race_arguments(parser: argparse.ArgumentParser, peer: bool = False) -> None:
    add = parser.add_argument
    add("--rounds", type=positive, default=3, help="runs of each contender (%(default)s)")
    add("--ours", type=shlex.split, default=[], metavar="'ARGS'", help="more options for imatrix")
    if peer:
        add("--no-peer", action="store_true", help="leave llama.cpp's tools out")


def add_text_arguments(parser: argparse.ArgumentParser, chunks: int | None) -> None:
    add = parser.add_argument
    add("--text", type=existing_file, help="a plain text (documents of the built-in corpus)")
    add("--chunks", type=positive, default=chunks, help=f"({chunks or 'by the model'})")
    add("-c", "--ctx-size", type=positive, default=512, help="(%(default)s)")


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise ValueError(text)
    return number


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is no file")
    return Path(text).absolute()


def checkout(text: str) -> Path:
    # Python would fall back on the installed imatrix, and we would race ourselves.
    if not Path(text, "imatrix/__main__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is no checkout of imatrix")
    return Path(text).resolve()

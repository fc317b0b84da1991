"""The settings at which one of llama.cpp's tools is fastest, so that it is a fair contender."""

import argparse
import hashlib
import json
import shlex
import tempfile
from pathlib import Path

import psutil

from scripts.benchmarks import machine
from scripts.benchmarks.harness import Bench, say
from scripts.benchmarks.measure import Command, measure
from tests.support import llama_tools
from tests.support.cache import cached, folder

TRIAL_CHUNKS = 2
TRIAL_TOKENS = (TRIAL_CHUNKS + 1) * 512


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peer", type=shlex.split, metavar="'ARGS'", help="the tool's settings (found by trial)"
    )


def fastest(bench: Bench, tool: Command, model: Path, text: Path) -> list[str]:
    """Tries one change at a time, and keeps each that makes a short run faster."""
    if bench.options.peer is not None:
        return bench.options.peer
    changes = [{"-fa": "off"}, {"-b": "1024", "-ub": "1024"}, {"-ub": "256"}]
    physical = psutil.cpu_count(logical=False) or bench.threads
    if physical < bench.threads:
        changes.append({"-t": str(physical)})

    def trial(settings: dict[str, str]) -> float:
        command = [*tool, "-m", model, "-f", text, "--chunks", TRIAL_CHUNKS, *_words(settings)]
        with tempfile.TemporaryDirectory(dir=bench.scratch) as place:
            seconds = measure(command, Path(place)).seconds
        say(f"Trial of {shlex.join(_words(settings))}: {seconds:.1f} s")
        return seconds

    def search() -> list[str]:
        best = {"-c": "512", "-b": "512", "-ub": "512", "-t": str(bench.threads), "-fa": "on"}
        least = trial(best)
        for change in changes:
            seconds = trial(best | change)
            if seconds < least:
                best |= change
                least = seconds
        del best["-c"]
        return _words(best)

    facts = [machine.processor(), bench.threads, llama_tools.RELEASE, tool, changes]
    facts.append(model.stat().st_size)
    name = f"trials/{model.stem}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}.json"
    if bench.busy and not (folder() / name).exists():
        return search()  # A choice that other work has skewed must not handicap later runs.
    return json.loads(cached(name, lambda path: path.write_text(json.dumps(search()))).read_text())


def _words(settings: dict[str, str]) -> list[str]:
    return [word for pair in settings.items() for word in pair]

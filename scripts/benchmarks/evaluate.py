"""Times `imatrix evaluate` against llama-perplexity, on eight quantized models.

Each contender runs the base, saves its predictions, and scores the models. The gap is the largest
of any of our figures from the contender's, beyond the rounding of its print.
"""

import argparse
import shlex
from pathlib import Path
from typing import Any

from scripts.benchmarks import harness, models, peer_settings
from scripts.benchmarks.harness import OURS, Bench, Result
from scripts.benchmarks.measure import Command
from scripts.benchmarks.steps import step
from tests.support import llama_tools
from tests.support.text import DATA

PEER = "llama-perplexity"
TYPES = "Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0"
BASE = "base"
LAST_LINE = "Same top p:"
TOLERANCE = 0.02  # Of the mean divergence. Rarer figures move more, and are only reported.

Figures = dict[str, tuple[float, float]]  # A value, and what its last digit is worth.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16"])
    parser.add_argument("--types", nargs="+", default=TYPES, metavar="TYPE")
    harness.add_text_arguments(parser, chunks=8)
    harness.add_race_arguments(parser, peer=True)
    peer_settings.add_argument(parser)


def run(bench: Bench, options: argparse.Namespace) -> None:
    if not options.no_peer and options.chunks * (options.ctx_size // 2 - 1) < 100:
        raise RuntimeError(f"{PEER} needs 100 scored tokens for its figures; give more --chunks.")
    text = options.text or DATA / "evaluation.txt"
    size = ["-c", options.ctx_size]
    passages = ["-f", text, *size, "--chunks", options.chunks]
    for name in options.models:
        base = models.find(name, bench.scratch)
        files = [models.find(str(quantized(base, kind)), bench.scratch) for kind in options.types]
        peer: dict[str, list[Command]] = {}
        attention = []
        if not options.no_peer:
            tool = [llama_tools.tool(PEER), "--no-warmup", "-fit", "off"]
            settings = peer_settings.fastest(bench, tool, files[len(files) // 2], text)
            tool += [*settings, "--kl-divergence-base", bench.scratch / BASE]
            peer[PEER] = [[*tool, "-m", base, *passages]]
            peer[PEER] += [[*tool, "-m", file, *size, "--kl-divergence"] for file in files]
            if "-fa" in settings:  # Another kind of attention is other arithmetic.
                attention = ["-fa", settings[settings.index("-fa") + 1]]

        job = ["evaluate", base, *attention, "--no-resume"]
        bench.warm_up(*job, files[0], "-f", text, *size, "--chunks", 1)
        contenders = bench.each_tree(*job, *files, *passages, "--save-base", BASE) | peer
        results = bench.race(f"{name}, {len(files)} models, {options.chunks} chunks", contenders)

        ours = results[OURS].summary()["models"]
        for contender, result in results.items():
            folder = bench.scratch if contender == PEER else result.folder
            result.row["base_mb"] = (folder / BASE).stat().st_size / 1e6
            if contender == PEER:
                add_gaps(bench, result, ours, printed_figures(result, peer[PEER]))
                result.row["settings"] = shlex.join(settings)
            elif contender != OURS:
                theirs = [{"kld": (each["kld"], 0.0)} for each in result.summary()["models"]]
                add_gaps(bench, result, ours, theirs)


def quantized(base: Path, kind: str) -> Path:
    def make(path: Path) -> None:
        llama_tools.run(llama_tools.tool("llama-quantize"), base, path, kind)

    return step(f"{kind}.gguf", make, base)


def printed_figures(result: Result, commands: list[Command]) -> list[Figures]:
    """For each model. The first command ran the base."""
    found = []
    for run, (_, *arguments) in zip(result.rounds[-1][1:], commands[1:], strict=True):
        log = run.printed + run.log
        if LAST_LINE not in log:
            log = llama_tools.perplexity_log(LAST_LINE, *arguments)  # A second try is not timed.
        found.append(llama_tools.perplexity_figures(log))
    return found


def add_gaps(bench: Bench, result: Result, ours: list[Any], theirs: list[Figures]) -> None:
    gaps = {}
    for kind, score, figures in zip(bench.options.types, ours, theirs, strict=True):
        for key, (value, digit) in figures.items():
            beyond = max(0, abs(score[key] - value) - digit / 2)
            gaps[key, kind] = beyond / max(abs(value), digit, 1e-12)
        far = f"the divergence of {kind} is far from that of {result.row['contender']}"
        bench.require(gaps["kld", kind] <= TOLERANCE, far)
    key, kind = max(gaps, key=gaps.get)
    result.row["largest_gap"] = gaps[key, kind]
    result.row["gap_in"] = f"{key} of {kind}"

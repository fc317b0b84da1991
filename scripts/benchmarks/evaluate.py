"""Times `imatrix evaluate` against llama-perplexity, on eight quantized models.

Each contender runs the base, saves its predictions, and scores the models. The gap is the largest
of any of our figures from the contender's, beyond the rounding of its print.

`--case long` takes the peak memory of long chunks instead, on a random model with a large
vocabulary. `--case release` makes a default release, and finds the evaluation's share of it.
"""

import argparse
import json
import re
import shlex
from pathlib import Path
from typing import Any

from scripts.benchmarks import harness, models, peer_settings
from scripts.benchmarks.harness import OURS, Bench, Result
from scripts.benchmarks.measure import Command, measure
from scripts.benchmarks.steps import step
from tests.support import llama_tools, random_models
from tests.support.text import DATA

PEER = "llama-perplexity"
TYPES = "Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0"
BASE = "base"
LAST_LINE = "Same top p:"
TOLERANCE = 0.02  # Of the mean divergence. Rarer figures move more, and are only reported.
LONG_CHUNK = 10_000
LARGE_VOCABULARY = 262_144
MOST_MB = 1000  # Beside the weights.

Figures = dict[str, tuple[float, float]]  # A value, and what its last digit is worth.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16"])
    parser.add_argument("--case", choices=CASES, default="speed", help="(%(default)s)")
    parser.add_argument("--types", nargs="+", default=TYPES, metavar="TYPE")
    harness.add_text_arguments(parser, chunks=8)
    harness.add_race_arguments(parser, peer=True)
    peer_settings.add_argument(parser)


def run(bench: Bench, options: argparse.Namespace) -> None:
    CASES[options.case](bench, options)


def long_chunks(bench: Bench, options: argparse.Namespace) -> None:
    """Two chunks side by side are the most that a model in memory takes."""
    sizes = {"width": 64, "layers": 1, "context_length": LONG_CHUNK}
    model = bench.scratch / "long.gguf"
    random_models.dense(model, vocabulary_size=LARGE_VOCABULARY, **sizes)
    job = ["evaluate", model, model, "-f", bench.text(2 * LONG_CHUNK), "-c", LONG_CHUNK]
    job += ["--no-resume", "--scratch-dir", bench.scratch]
    cases = {
        "in memory": ["--chunks", 2, "--workers", 2],
        "streamed": ["--chunks", 1, "--max-memory", least_memory(bench, job)],
    }
    for case, more in cases.items():
        result = bench.race(f"long chunks, {case}", bench.each_tree(*job, *more))[OURS]
        beside = result.row["peak_mb"] - model.stat().st_size / 1e6
        # A streamed model's weights are never all there, so none of the peak is put down to them.
        beside = max(beside, result.row["private_mb"])
        result.row["beside_weights_mb"] = round(beside)
        bench.require(beside < MOST_MB, f"{case}, long chunks take {beside:.0f} MB")
        was_streamed = "does not fit" in result.rounds[-1][-1].log
        bench.require(was_streamed == (case == "streamed"), f"the model did not run {case}")


def least_memory(bench: Bench, job: list[Any]) -> str:
    """From the refusal of less."""
    try:
        measure(bench.each_tree(*job, "--max-memory", "1M")[OURS][0])
    except RuntimeError as refusal:
        if least := re.search(r"works is ([\w.]*\w)", str(refusal)):
            return least[1]
        raise
    raise RuntimeError("A megabyte of memory was not refused.")


def share_of_release(bench: Bench, options: argparse.Namespace) -> None:
    for name in options.models:
        base = models.find(name, bench.scratch)
        [command] = bench.each_tree("release", base, "-o", bench.scratch / base.stem)[OURS]
        release = measure(command)
        files = [each["path"] for each in json.loads(release.printed)["models"]]
        [command] = bench.each_tree("evaluate", base, *files, "--no-resume")[OURS]
        evaluation = measure(command)
        pair = next(
            each
            for each in json.loads(evaluation.printed)["differences"]
            if all(re.search(r"Q4_K_[SM]\.gguf$", each[key]) for key in ("first", "second"))
        )
        share = evaluation.seconds / release.seconds
        apart = abs(pair["kld"]) / pair["kld_error"]
        row = {"case": name, "seconds": release.seconds, "share": share, "errors_apart": apart}
        bench.rows.append(row)
        bench.require(share <= 1 / 3, f"evaluating takes {share:.0%} of the release of {name}")
        bench.require(apart >= 2, f"Q4_K_S and Q4_K_M of {name} are {apart:.1f} errors apart")


def speed(bench: Bench, options: argparse.Namespace) -> None:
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


CASES = {"speed": speed, "long": long_chunks, "release": share_of_release}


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

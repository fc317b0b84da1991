"""Times `imatrix collect` against `llama-imatrix --no-ppl` at its fastest settings.

A distance is that of our sums from the contender's, as `imatrix compare` reports it.
"""

import argparse
import shlex

import imatrix
from scripts.benchmarks import harness, models, peer_settings
from scripts.benchmarks.harness import OURS, Bench, Result
from tests.support import llama_tools

PEER = "llama-imatrix"
OUTPUT = "imatrix.gguf"
CHUNKS = {
    "smollm2-bf16": 32,
    "smollm2-f16": 32,
    "granite4-bf16": 16,
    "granite-bf16": 12,
    "granite-q8_0": 12,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, list(CHUNKS))
    harness.add_text_arguments(parser, chunks=None)
    harness.add_race_arguments(parser, peer=True)
    peer_settings.add_argument(parser)


def run(bench: Bench, options: argparse.Namespace) -> None:
    for name in options.models:
        model = models.find(name, bench.scratch)
        # As many tokens whatever the chunks' size, and a chunk for each core.
        usual = max(CHUNKS.get(name, 16) * 512 // options.ctx_size, bench.threads)
        chunks = options.chunks or usual
        text = bench.text(max((chunks + 1) * options.ctx_size, peer_settings.TRIAL_TOKENS))
        job = ["-m", model, "-f", text, "-o", OUTPUT, "-c", options.ctx_size]
        bench.warm_up("collect", *job, "--chunks", min(chunks, bench.threads))
        contenders = bench.each_tree("collect", *job, "--chunks", chunks)
        if not options.no_peer:
            tool = [llama_tools.tool(PEER), "--no-ppl"]
            settings = peer_settings.fastest(bench, tool, model, text)
            contenders[PEER] = [[*tool, *settings, *job, "--chunks", chunks]]

        results = bench.race(f"{name}, {chunks} × {options.ctx_size}", contenders)
        add_distances(bench, results)
        for contender, result in results.items():
            done = imatrix.load(result.folder / OUTPUT).chunk_count
            bench.require(done == chunks, f"{contender} found {done} chunks in {text}")
        if not options.no_peer:
            results[PEER].row["settings"] = shlex.join(settings)


def add_distances(bench: Bench, results: dict[str, Result], most: float = 0.1) -> None:
    """Of our imatrix from each other contender's. By default `most` allows for any rounding."""
    for name, result in results.items():
        if name == OURS:
            continue
        found = imatrix.compare(results[OURS].folder / OUTPUT, result.folder / OUTPUT)
        result.row["median_distance"] = found.median_distance
        result.row["largest_distance"] = found.max_distance
        bench.require(found.median_distance < most, f"our sums are far from those of {name}")
        bench.require(not found.only_in_second, f"only {name} wrote {found.only_in_second}")

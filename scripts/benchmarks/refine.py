"""Times `imatrix quantize --refine` against llama-imatrix and llama-quantize together.

For the memory that a huge model needs, give deepseek-8 and deepseek-256, which takes 45 GB of disk.
"""

import argparse

from scripts.benchmarks import harness, models
from scripts.benchmarks.harness import Bench
from tests.support import llama_tools

PEER = "llama-imatrix and llama-quantize"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16"])
    parser.add_argument("--type", default="Q4_K_M", help="(%(default)s)")
    harness.add_text_arguments(parser, chunks=32)
    harness.add_race_arguments(parser, peer=True)


def run(bench: Bench, options: argparse.Namespace) -> None:
    text = bench.text((options.chunks + 1) * options.ctx_size)
    job = ["quantize", "-o", "model.gguf", "--type", options.type, "--refine"]
    tiny = models.find("dense", bench.scratch)
    bench.warm_up(*job, tiny, "-f", text, "-c", options.ctx_size, "--chunks", 1)
    calibration = ["-f", text, "-c", options.ctx_size, "--chunks", options.chunks]
    for name in options.models:
        model = models.find(name, bench.scratch)
        contenders = bench.each_tree(*job, model, *calibration)
        if not options.no_peer:
            collect = [llama_tools.tool("llama-imatrix"), "--process-output", "--no-ppl"]
            quantize = [llama_tools.tool("llama-quantize"), "--imatrix", "imatrix.gguf"]
            contenders[PEER] = [
                [*collect, "-m", model, *calibration, "-o", "imatrix.gguf", "-t", bench.threads],
                [*quantize, model, "model.gguf", options.type, bench.threads],
            ]
        case = f"{name}, {options.type}, {options.chunks} × {options.ctx_size}"
        results = bench.race(case, contenders)
        for tree in bench.trees:
            # A matrix that is left out takes no time.
            reasons = results[tree.name].summary()["refinement"]["standard"].values()
            results[tree.name].row["unrefined"] = sum(sum(each.values()) for each in reasons)

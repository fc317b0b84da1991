"""Times `imatrix quantize --refine` against llama-imatrix and llama-quantize together.

Several --types are refined in one command. For the memory that a huge model needs, give deepseek-8
and deepseek-256, which takes 45 GB of disk.
"""

import argparse

from scripts.benchmarks import harness, judge, models
from scripts.benchmarks.harness import Bench
from tests.support import llama_tools

PEER = "llama-imatrix and llama-quantize"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16"])
    parser.add_argument("--types", nargs="+", default=["Q4_K_M"], metavar="TYPE", help="(Q4_K_M)")
    harness.add_text_arguments(parser, chunks=32)
    harness.add_race_arguments(parser, peer=True)
    judge.add_argument(parser)


def run(bench: Bench, options: argparse.Namespace) -> None:
    text = bench.text((options.chunks + 1) * options.ctx_size)
    tiny = models.find("dense", bench.scratch)
    warming = ["--type", "Q4_K_M", "-f", text, "-c", 64, "--chunks", 1]
    bench.warm_up("quantize", tiny, "-o", "model.gguf", "--refine", *warming)
    calibration = ["-f", text, "-c", options.ctx_size, "--chunks", options.chunks]
    job = ["quantize", "-o", "made", "--refine", *(f"--type={kind}" for kind in options.types)]
    for name in options.models:
        model = models.find(name, bench.scratch)
        contenders = bench.each_tree(*job, model, *calibration)
        if not options.no_peer:
            collect = [llama_tools.tool("llama-imatrix"), "--process-output", "--no-ppl"]
            quantize = [llama_tools.tool("llama-quantize"), "--imatrix", "imatrix.gguf"]
            contenders[PEER] = [
                [*collect, "-m", model, *calibration, "-o", "imatrix.gguf", "-t", bench.threads],
                *([*quantize, model, f"{k}.gguf", k, bench.threads] for k in options.types),
            ]
        case = f"{name}, {' '.join(options.types)}, {options.chunks} × {options.ctx_size}"
        results = bench.race(case, contenders)
        files = {}
        for tree in bench.trees:
            result = results[tree.name]
            made = result.summary().get("models", [result.summary()])
            # A matrix that is left out takes no time.
            reasons = (r for each in made for r in each["refinement"]["standard"].values())
            result.row["unrefined"] = sum(sum(each.values()) for each in reasons)
            files[tree.name] = [result.folder / each["outputs"][0] for each in made]
        judge.compare(bench, model, [f"{name}, {kind}" for kind in options.types], files)

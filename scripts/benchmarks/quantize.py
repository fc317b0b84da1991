"""Times twelve types in one run of `imatrix quantize` against twelve runs of llama-quantize.

Every contender's tensors must be the same as ours to the byte.
"""

import argparse
import hashlib
from pathlib import Path

import gguf

import imatrix
from scripts.benchmarks import harness, models
from scripts.benchmarks.harness import OURS, Bench, Result
from tests.support import llama_tools

PEER = "llama-quantize"
LADDER = (
    "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "Q4_0",
    "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite4-bf16"])
    parser.add_argument("--types", nargs="+", default=LADDER, metavar="TYPE")
    harness.add_race_arguments(parser, peer=True)


def run(bench: Bench, options: argparse.Namespace) -> None:
    def job(model: Path, types: list[str]) -> list[object]:
        imatrix.collect(model, chunks=2, threads=bench.threads).save(matrix)
        # With a single type, the output would be a file and not a folder.
        output = "models" if len(types) > 1 else "model.gguf"
        flags = [f"--type={kind}" for kind in types]
        return ["quantize", model, "-o", output, "--imatrix", matrix, *flags]

    matrix = bench.scratch / "imatrix.gguf"
    bench.warm_up(*job(models.find("dense", bench.scratch), ["Q4_K_M", "Q8_0"]))
    for name in options.models:
        model = models.find(name, bench.scratch)
        contenders = bench.each_tree(*job(model, options.types))
        if not options.no_peer:
            tool = [llama_tools.tool(PEER), "--imatrix", matrix, model]
            contenders[PEER] = [[*tool, f"{k}.gguf", k, bench.threads] for k in options.types]
        results = bench.race(f"{name}, {len(options.types)} types", contenders)
        if len(results) > 1:
            compare_tensors(bench, results)


def compare_tensors(bench: Bench, results: dict[str, Result]) -> None:
    def made(name: str) -> list[str]:
        folder = results[name].folder
        if name == PEER:
            return [digest(folder / f"{kind}.gguf") for kind in bench.options.types]
        summary = results[name].summary()
        return [digest(folder / each["output"]) for each in summary.get("models", [summary])]

    ours = made(OURS)
    for name in results.keys() - {OURS}:
        files = zip(bench.options.types, ours, made(name), strict=True)
        different = [kind for kind, our, their in files if our != their]
        results[name].row["same_tensors"] = not different
        bench.require(not different, f"{name} wrote other tensors in {', '.join(different)}")


def digest(model: Path) -> str:
    """Of each tensor's name, type and bytes."""
    total = hashlib.sha256()
    for tensor in sorted(gguf.GGUFReader(model).tensors, key=lambda tensor: tensor.name):
        total.update(f"{tensor.name} {tensor.tensor_type}".encode())
        total.update(tensor.data)
    return total.hexdigest()

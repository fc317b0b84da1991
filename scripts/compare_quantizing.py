"""`imatrix quantize` and `imatrix evaluate` against llama.cpp's tools on the same engine.

    python -m scripts.compare_quantizing bytes TEXT
    python -m scripts.compare_quantizing evaluate TEXT

Both print a table, and end with status 1 if a target is missed.
"""

import argparse
import filecmp
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from imatrix.formats.model import read_model
from tests.support import llama_tools
from tests.support.real_models import prepare

QUANTIZED = (("smollm2-bf16", "IQ4_NL"), ("granite-bf16", "Q4_K_M"))
EVALUATED = ("Q4_0", "Q8_0")
TOLERANCE = 0.02
LAST = "Same top p:"
# Our key, the peer's label, and the peer's unit.
FIGURES = (
    ("kld", r"Mean +KLD", 1),
    ("kld_p99", r"99\.0% +KLD", 1),
    ("same_top", r"Same top p", 0.01),
    ("perplexity", r"Mean PPL\(Q\) +", 1),
)


def ours(*arguments):
    command = [sys.executable, "-m", "imatrix", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def theirs(tool, *arguments):
    return llama_tools.run(llama_tools.tool(tool), *arguments)


def perplexity_log(ending, *arguments):
    """llama-perplexity exits without flushing its log, so a busy machine may need a few tries."""
    for _ in range(10):
        if ending in (log := theirs("llama-perplexity", *arguments)):
            return log
    raise RuntimeError(f"llama-perplexity never printed {ending!r}:\n{log[-2000:]}")


def timed(run, *arguments):
    started = time.perf_counter()
    return run(*arguments), time.perf_counter() - started


def equal_tensors(first, second):
    """How many tensors have the same type and bytes, and how many there are."""

    def content(tensor):
        return tensor.type, np.fromfile(tensor.path, "u1", tensor.nbytes, offset=tensor.offset).data

    a, b = read_model(first).tensors, read_model(second).tensors
    equal = sum(content(a[name]) == content(b[name]) for name in a.keys() & b.keys())
    return equal, len(a.keys() | b.keys())


def compare_bytes(arguments, folder):
    print("| Model | Type | Equal tensors | Equal files |\n|---|---|---:|---|")
    met = True
    for name, kind in QUANTIZED:
        model, matrix = prepare(name), folder / f"{name}.imatrix.gguf"
        text = "-f", arguments.text, "--chunks", arguments.chunks
        theirs("llama-imatrix", "-m", model, *text, "--no-ppl", "-o", matrix)
        outputs = folder / "ours.gguf", folder / "theirs.gguf"
        ours("quantize", model, "-o", outputs[0], "--type", kind, "--imatrix", matrix)
        theirs("llama-quantize", "--imatrix", matrix, model, outputs[1], kind)
        equal, total = equal_tensors(*outputs)
        whole = "yes" if filecmp.cmp(*outputs, shallow=False) else "no"
        print(f"| {name} | {kind} | {equal} of {total} | {whole} |", flush=True)
        met &= equal == total
    return met


def compare_evaluate(arguments, folder):
    base = prepare("smollm2-bf16")
    models = [folder / f"{kind}.gguf" for kind in EVALUATED]
    for model, kind in zip(models, EVALUATED, strict=True):
        theirs("llama-quantize", base, model, kind)
    text = "-f", arguments.text, "--chunks", arguments.chunks
    logits = "--kl-divergence-base", folder / "logits"

    def three_runs():
        theirs("llama-perplexity", "-m", base, *text, *logits)
        return [theirs("llama-perplexity", "-m", m, *logits, "--kl-divergence") for m in models]

    our_times, their_times = [], []
    for _ in range(arguments.repeats):
        result, seconds = timed(ours, "evaluate", base, *models, *text)
        our_times.append(seconds)
        logs, seconds = timed(three_runs)
        their_times.append(seconds)
    logs = [  # A second try is not timed.
        log if LAST in log else perplexity_log(LAST, "-m", model, *logits, "--kl-divergence")
        for log, model in zip(logs, models, strict=True)
    ]

    print("| Model | Figure | imatrix | llama-perplexity | Difference |\n|---|---|---:|---:|---:|")
    met = True
    for kind, score, log in zip(EVALUATED, result["models"], logs, strict=True):
        for key, label, unit in FIGURES:
            expected = float(re.search(label + r": +(\S+)", log)[1]) * unit
            off = score[key] / expected - 1
            print(f"| {kind} | {key} | {score[key]:.5g} | {expected:.5g} | {off:+.2%} |")
            met &= abs(off) <= TOLERANCE
    mine, others = statistics.median(our_times), statistics.median(their_times)
    print(f"| Both | seconds | {mine:.1f} | {others:.1f} | {mine / others - 1:+.0%} |")
    return met and mine <= others


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("bytes", "evaluate"))
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=3, help="of the timing; the median counts")
    arguments = parser.parse_args()
    compare = compare_bytes if arguments.what == "bytes" else compare_evaluate
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if compare(arguments, Path(folder)) else 1)


if __name__ == "__main__":
    main()

"""Checks that another checkout gives the same sums and standard files, on every architecture.

The models are those of llama.cpp's test generator, and our four random ones. Both trees quantize
with the other checkout's imatrix. Each model gets one thread, and --threads run at a time (1).
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np

import imatrix
from scripts.benchmarks import models
from scripts.benchmarks.harness import Bench, Row
from tests.support import llama_tools
from tests.support.text import write_text

TYPES = "Q4_0", "Q4_K_M"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="such as qwen3-dense (all)")
    parser.add_argument("--matmul", choices=("ggml", "blas", "kernel", "narrow"), default="ggml")


def run(bench: Bench, options: argparse.Namespace) -> None:
    known = llama_tools.zoo() | {name: models.find(name, bench.scratch) for name in models.RANDOM}
    if unknown := set(options.models) - known.keys():
        raise RuntimeError(f"There is no model {', '.join(unknown)}.")
    names = options.models or list(known)
    ours = bench.scratch / "ours"
    theirs = bench.scratch / "theirs"
    order = {
        "models": {name: str(known[name]) for name in names},
        "text": str(write_text(bench.scratch / "text.txt", 4000)),
        "matmul": options.matmul,
        "types": TYPES,
        "imatrices": str(theirs),
        "jobs": options.threads or 1,
    }
    our_tree, their_tree = bench.trees
    for tree, folder in ((their_tree, theirs), (our_tree, ours)):
        folder.mkdir()
        command = tree.python(Path(__file__).with_name("same_worker.py"))
        if subprocess.run(command, input=json.dumps(order), text=True, cwd=folder).returncode:
            raise RuntimeError(f"The run of {tree.name} failed.")
    for name in names:
        row = compare(ours / name, theirs / name)
        bench.rows.append({"case": name} | row)
        different = [key for key, value in row.items() if value is False]
        bench.require(not different, f"{name}: not the same {', '.join(different)}")
        bench.require("refusal" not in row, f"{name}: {row.get('refusal')}")


def compare(ours: Path, theirs: Path) -> Row:
    """Of the folders that the two trees filled for one model."""
    for whose, folder in (("ours", ours), ("the other", theirs)):
        if (folder / "refusal").exists():
            return {"refusal": f"{whose}: {' '.join((folder / 'refusal').read_text().split())}"}
    first = imatrix.load(ours / "imatrix.gguf")
    second = imatrix.load(theirs / "imatrix.gguf")
    row: Row = {"sums": equal(first, second)}
    row["largest_distance"] = imatrix.compare(first, second).max_distance
    for kind in TYPES:
        our = json.loads((ours / f"{kind}.json").read_text())
        their = json.loads((theirs / f"{kind}.json").read_text())
        for part in our:
            row[f"{kind} {part}"] = our[part] == their[part]
    return row


def equal(first: imatrix.Imatrix, second: imatrix.Imatrix) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(getattr(first[name], part), getattr(second[name], part))
        for name in first
        for part in ("squares", "sums", "counts")
    )

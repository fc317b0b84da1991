"""`imatrix quantize --refine` against the best that llama.cpp's own tools do with the same text.

    python -m scripts.compare_refining wiki.test.raw zipfile.py

Prints the table of docs/refining.md, and ends with status 1 unless refining gains in every cell.
Each finished step is kept in the development cache's folder `refining`, under a digest of its
inputs and of the code that made it.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf

import imatrix
from imatrix.workers.machine import Machine
from scripts import peer
from scripts.cache import cached
from scripts.models import prepare
from scripts.text import write_text

TYPES = "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"
JUDGED_CHUNKS = {"granite4-bf16": 6, "granite-bf16": 4, "smollm2-bf16": 6, "gpt2-f16": 6}
APART = "gpt2-f16"  # Its tied head is most of its error, which no large model's is.
SKIPPED_CHUNKS = 16  # The damping was chosen on the start of wiki.test.raw, and on argparse.py.
IMATRIX = sys.executable, "-m", "imatrix"
PACKAGE = Path(imatrix.__file__).parent


class Cell(NamedTuple):
    standard: float
    refined: float
    error: float  # Of their difference.
    within_noise: bool

    @property
    def change(self):
        return self.refined / self.standard - 1

    def __str__(self):
        change = f"{self.change:+.0%} ± {self.error / self.standard:.0%}".replace("-", "−")
        return (
            f"{self.standard:#.3g} → {self.refined:#.3g} | {change}"
            + " (noise)" * self.within_noise
        )


@cache
def digest(path):
    """Of a file, or of the files in a folder."""
    total = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and "__pycache__" not in file.parts:
            with file.open("rb") as stream:
                total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()


def step(make, *facts):
    """The file that `make` writes, once for these facts. A path counts by its content."""
    known = [digest(fact) if isinstance(fact, Path) else str(fact) for fact in facts]
    return cached(f"refining/{hashlib.sha256(repr(known).encode()).hexdigest()[:16]}.gguf", make)


def engine():
    """Names the engine's build."""
    return peer.tools().name


def standard(model, kind, calibration, threads):
    """With an entry for the output head, which llama-imatrix leaves out unless it is asked."""
    collect = [
        peer.tool("llama-imatrix"),
        "-m",
        model,
        *calibration,
        "--process-output",
        "--no-ppl",
    ]
    matrix = step(lambda path: peer.run(*collect, "-t", threads, "-o", path), *collect, engine())
    if not imatrix.load(matrix).keys() & {"output.weight", "token_embd.weight"}:
        sys.exit(f"llama-imatrix made no entry for the head of {model}.")
    command = [peer.tool("llama-quantize"), "--imatrix", matrix, model]
    return step(lambda path: peer.run(*command, path, kind, threads), *command, kind, engine())


def refined(model, kind, calibration, threads):
    command = ["quantize", model, "--type", kind, "--refine", *calibration]
    return step(
        lambda path: peer.run(*IMATRIX, *command, "-t", threads, "-o", path),
        *command,
        PACKAGE,
        engine(),
    )


def judged(model, pairs, text, chunks, threads):
    """A cell for each pair of a standard and a refined model."""
    command = ["evaluate", model, *(path for pair in pairs for path in pair), "-f", text]
    command += ["--from-chunk", SKIPPED_CHUNKS, "--chunks", chunks, "--json"]

    def make(path):
        words = map(str, [*IMATRIX, *command, "-t", threads])
        path.write_bytes(subprocess.check_output(list(words)))

    result = json.loads(step(make, *command, PACKAGE, engine()).read_bytes())
    models = result["models"]
    differences = {(each["first"], each["second"]): each for each in result["differences"]}
    for first, second in zip(models[::2], models[1::2], strict=True):
        paired = differences[first["path"], second["path"]]
        yield Cell(first["kld"], second["kld"], paired["kld_error"], paired["within_noise"])


def bits(model):
    """For each weight of the layers' matrices: a type's name says little where rows do not fit."""
    tensors = gguf.GGUFReader(model).tensors
    matrices = [t for t in tensors if t.name.startswith("blk.") and len(t.shape) > 1]
    return 8 * sum(t.n_bytes for t in matrices) / sum(t.n_elements for t in matrices)


def compare(name, text, arguments):
    """Prints a model's rows, and returns their cells."""
    model, threads = prepare(name), arguments.threads
    calibration = ["-f", text, "-c", 512, "--chunks", arguments.chunks]
    pairs = [
        [way(model, kind, calibration, threads) for way in (standard, refined)] for kind in TYPES
    ]
    prose, code = (
        list(judged(model, pairs, judge, JUDGED_CHUNKS[name], threads))
        for judge in (arguments.prose, arguments.code)
    )
    for kind, (_, output), *cells in zip(TYPES, pairs, prose, code, strict=True):
        print(f"| {name} | {kind} | {bits(output):.1f} | {cells[0]} | {cells[1]} |", flush=True)
    return prose + code


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prose", type=Path, help="to judge on")
    parser.add_argument("code", type=Path, help="to judge on")
    parser.add_argument("--text", type=Path, help="to calibrate on (the built-in corpus's)")
    parser.add_argument("--chunks", type=int, default=16, help="to calibrate on (%(default)s)")
    parser.add_argument("--models", nargs="+", choices=JUDGED_CHUNKS, default=list(JUDGED_CHUNKS))
    parser.add_argument("-t", "--threads", type=int, default=Machine.here().cores)
    arguments = parser.parse_args()

    print("| Model | Type | Bits | Prose | Change | Code | Change |\n|---|---|" + "--:|" * 5)
    with tempfile.TemporaryDirectory() as folder:
        # Plain text, so that both sides get the same tokens.
        text = arguments.text or write_text(Path(folder, "mixed.txt"), 6000 * arguments.chunks)
        cells = {name: compare(name, text, arguments) for name in arguments.models}
    if changes := [cell.change for name in cells.keys() - {APART} for cell in cells[name]]:
        median, least, most = statistics.median(changes), max(changes), min(changes)
        print(f"\nMedian without {APART}: {median:+.0%}, from {least:+.0%} to {most:+.0%}.")
    sys.exit(0 if all(cell.change < 0 for each in cells.values() for cell in each) else 1)


if __name__ == "__main__":
    main()

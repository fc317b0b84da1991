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

MODELS = "granite4-bf16", "smollm2-bf16", "granite-bf16", "gpt2-f16"
APART = "gpt2-f16"  # Its tied head is most of its error, which no large model's is.
TYPES = "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"
CALIBRATION_SIZE = 512
JUDGED_SIZE = 256  # For the same time, short chunks give the standard error more to go by.
SKIPPED = 32  # The damping was chosen on the start of wiki.test.raw, and on argparse.py.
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
        change = f"{percent(self.change)} ± {self.error / self.standard:.0%}"
        noise = " (noise)" * self.within_noise
        return f"{self.standard:#.3g} → {self.refined:#.3g} | {change}{noise}"


def percent(change):
    return f"{change:+.0%}".replace("-", "−")


@cache
def digest(path):
    """Of a file, or of the files in a folder."""
    total = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and "__pycache__" not in file.parts:
            with file.open("rb") as stream:
                total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()


def step(name, make, *facts):
    """The file that `make` writes, once for these facts and this build of the engine.

    A path counts by its content.
    """
    known = [digest(fact) if isinstance(fact, Path) else fact for fact in facts]
    key = hashlib.sha256(repr([*known, peer.tools().name]).encode()).hexdigest()[:16]
    return cached(f"refining/{key}-{name}", make)


def standard(model, kind, text, chunks, threads):
    """With an entry for the output head, tied or not, which llama-imatrix makes only if asked."""
    options = ["-m", model, "-f", text, "-c", CALIBRATION_SIZE, "--chunks", chunks]
    options += ["--process-output", "--no-ppl"]

    def collect(path):
        peer.run(peer.tool("llama-imatrix"), *options, "-t", threads, "-o", path)

    def quantize(path):
        peer.run(peer.tool("llama-quantize"), "--imatrix", matrix, model, path, kind, threads)

    matrix = step("imatrix.gguf", collect, *options)
    if not imatrix.load(matrix).keys() & {"output.weight", "token_embd.weight"}:
        sys.exit(f"llama-imatrix made no entry for the head of {model}.")
    return step("standard.gguf", quantize, model, kind, matrix)


def refined(model, kind, text, chunks, threads):
    def quantize(path):
        options = {"files": text, "ctx_size": CALIBRATION_SIZE, "chunks": chunks}
        imatrix.quantize(model, path, kind, refine=True, threads=threads, **options)

    return step("refined.gguf", quantize, model, kind, text, CALIBRATION_SIZE, chunks, PACKAGE)


def judged(model, pairs, text, chunks, threads):
    """A cell for each pair of a standard and a refined model."""
    models = [path for pair in pairs for path in pair]
    options = {"ctx_size": JUDGED_SIZE, "from_chunk": SKIPPED, "chunks": chunks}

    def evaluate(path):
        result = imatrix.evaluate(model, *models, files=text, threads=threads, **options)
        paired = {(each.first, each.second): each for each in result.differences}
        cells = []
        for first, second in zip(result.models[::2], result.models[1::2], strict=True):
            difference = paired[first.path, second.path]
            cells.append(Cell(first.kld, second.kld, difference.kld_error, difference.within_noise))
        path.write_text(json.dumps(cells))

    saved = step("cells.json", evaluate, model, *models, text, options, PACKAGE)
    return [Cell(*values) for values in json.loads(saved.read_bytes())]


def bits(model):
    """For each weight of the layers' matrices: a type's name says little where rows do not fit."""
    tensors = gguf.GGUFReader(model).tensors
    matrices = [t for t in tensors if t.name.startswith("blk.") and len(t.shape) > 1]
    return 8 * sum(t.n_bytes for t in matrices) / sum(t.n_elements for t in matrices)


def compare(name, text, arguments):
    """Prints a model's rows, and returns their cells."""
    model, threads = prepare(name), arguments.threads
    pairs = [
        [way(model, kind, text, arguments.chunks, threads) for way in (standard, refined)]
        for kind in arguments.types
    ]
    prose, code = (
        judged(model, pairs, judge, arguments.judged, threads)
        for judge in (arguments.prose, arguments.code)
    )
    for kind, (_, output), *cells in zip(arguments.types, pairs, prose, code, strict=True):
        print(f"| {name} | {kind} | {bits(output):.1f} | {cells[0]} | {cells[1]} |", flush=True)
    return prose + code


def main(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prose", type=Path, help="to judge on")
    parser.add_argument("code", type=Path, help="to judge on")
    parser.add_argument("--text", type=Path, help="to calibrate on (the built-in corpus's)")
    parser.add_argument("--chunks", type=int, default=16, help="to calibrate on (%(default)s)")
    parser.add_argument("--judged", type=int, default=8, help="chunks of each text (%(default)s)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("-t", "--threads", type=int, default=Machine.here().cores)
    arguments = parser.parse_args(words)
    if arguments.judged < 2:
        parser.error("a standard error takes --judged 2 or more")

    print("| Model | Type | Bits | Prose | Change | Code | Change |\n|---|---|" + "--:|" * 5)
    with tempfile.TemporaryDirectory() as folder:
        # Plain text, so that both sides get the same tokens.
        text = arguments.text or write_text(Path(folder, "mixed.txt"), 6000 * arguments.chunks)
        cells = {name: compare(name, text, arguments) for name in arguments.models}
    if changes := [cell.change for name in cells.keys() - {APART} for cell in cells[name]]:
        median, least, most = (percent(way(changes)) for way in (statistics.median, max, min))
        print(f"\nMedian without {APART}: {median}, from {least} to {most}.")
    return 0 if all(cell.change < 0 for each in cells.values() for cell in each) else 1


if __name__ == "__main__":
    sys.exit(main())

"""What the comparisons of quality share: llama.cpp's best model, and a judge of others against it.

Each finished step is kept in the development cache's folder `judging`, under a digest of its inputs
and of the code that made it.
"""

import argparse
import hashlib
import json
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf

import imatrix
from imatrix.workers.machine import Machine
from tests.support import llama_tools
from tests.support.cache import cached
from tests.support.text import write_text

CALIBRATION_SIZE = 512
JUDGED_SIZE = 256  # For the same time, short chunks give the standard error more to go by.
SKIPPED = 32  # Refining was tuned on the start of wiki.test.raw, and on argparse.py.
PACKAGE = Path(imatrix.__file__).parent
ENDS = "token_embd.weight", "output.weight"


class Cell(NamedTuple):
    standard: float
    ours: float
    error: float  # Of their difference.

    @property
    def change(self):
        return self.ours / self.standard - 1

    def __str__(self):
        return f"{percent(self.change)} ± {self.error / self.standard:.0%}"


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
    key = hashlib.sha256(repr([*known, llama_tools.tools().name]).encode()).hexdigest()[:16]

    def timed(path):
        started = time.monotonic()
        make(path)
        taken = str(time.monotonic() - started)
        cached(f"judging/{key}-{name}.seconds", lambda file: file.write_text(taken))

    return cached(f"judging/{key}-{name}", timed)


def seconds(path):
    """That a step took."""
    return float(Path(f"{path}.seconds").read_text())


def parse(doc, words, models, types, chunks):
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prose", type=Path, help="to judge on")
    parser.add_argument("code", type=Path, help="to judge on")
    parser.add_argument("--text", type=Path, help="to calibrate on (the built-in corpus's)")
    parser.add_argument("--chunks", type=int, default=chunks, help="to calibrate on (%(default)s)")
    parser.add_argument("--judged", type=int, default=8, help="chunks of each text (%(default)s)")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--types", nargs="+", default=types)
    parser.add_argument("--without", nargs="+", default=(), help="columns to leave out")
    parser.add_argument("-t", "--threads", type=int, default=Machine.here().cores)
    arguments = parser.parse_args(words)
    if arguments.judged < 2:
        parser.error("a standard error takes --judged 2 or more")
    # Plain text, so that both sides get the same tokens.
    length = 6000 * arguments.chunks
    arguments.text = arguments.text or step("mixed.txt", lambda to: write_text(to, length), length)
    return arguments


class Bench:
    """For one model."""

    def __init__(self, model, arguments):
        self.model, self.arguments = model, arguments
        self.threads, text, chunks = arguments.threads, arguments.text, arguments.chunks
        self.text = {"files": text, "ctx_size": CALIBRATION_SIZE, "chunks": chunks}
        # With an entry for the output head, tied or not, which llama-imatrix makes only if asked.
        options = ["-m", model, "-f", text, "-c", CALIBRATION_SIZE, "--chunks", chunks]
        options += ["--process-output", "--no-ppl"]
        command = llama_tools.tool("llama-imatrix"), *options, "-t", self.threads
        self.matrix = step(
            "imatrix.gguf", lambda path: llama_tools.run(*command, "-o", path), *options
        )
        if not imatrix.load(self.matrix).keys() & set(ENDS):
            sys.exit(f"llama-imatrix made no entry for the head of {model}.")

    def standard(self, kind, *options):
        def quantize(path):
            files = "--imatrix", self.matrix, self.model, path
            llama_tools.run(
                llama_tools.tool("llama-quantize"), *options, *files, kind, self.threads
            )

        return step("standard.gguf", quantize, self.model, kind, self.matrix, *options)

    def refined(self, **options):
        def quantize(path):
            keywords = options | self.text | {"threads": self.threads}
            imatrix.quantize(self.model, path, refine=True, **keywords)

        facts = *options, *options.values(), *self.text.values()
        return step("refined.gguf", quantize, self.model, *facts, PACKAGE)

    def cells(self, standard, *others):
        """For each of the others, its cell on prose and its cell on code."""
        texts = self.arguments.prose, self.arguments.code
        return list(zip(*(self._cells(text, [standard, *others]) for text in texts), strict=True))

    def _cells(self, text, models):
        options = {"ctx_size": JUDGED_SIZE, "from_chunk": SKIPPED, "chunks": self.arguments.judged}

        def save(path):
            imatrix.evaluate(self.model, files=text, save_base=path, **options)

        def evaluate(path):
            result = imatrix.evaluate(base, *models, threads=self.threads)
            first, *others = result.models
            paired = zip(others, result.differences, strict=False)  # The first's pairs come first.
            path.write_text(json.dumps([(first.kld, s.kld, d.kld_error) for s, d in paired]))

        base = step("base", save, self.model, text, options)
        saved = step("cells.json", evaluate, base, *models)
        return [Cell(*values) for values in json.loads(saved.read_bytes())]


def layers_bits(model):
    """For each weight of the layers' matrices: a type's name says little where rows do not fit."""
    tensors = gguf.GGUFReader(model).tensors
    matrices = [t for t in tensors if t.name.startswith("blk.") and len(t.shape) > 1]
    return 8 * sum(t.n_bytes for t in matrices) / sum(t.n_elements for t in matrices)

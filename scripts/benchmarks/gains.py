"""What the comparisons of quality share: llama.cpp's best model, and a judge of ours against it.

Each model is a step that is kept, so a run that is interrupted goes on where it stopped.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import numpy as np

import imatrix
from imatrix.options.run import RunOptions
from imatrix.stages.evaluate import passages
from imatrix.stages.evaluate.run import run_evaluation
from imatrix.text.tokenizer import Tokenizer
from scripts.benchmarks import models
from scripts.benchmarks.harness import Bench, Tree
from scripts.benchmarks.measure import measure
from scripts.benchmarks.steps import step
from tests.support import llama_tools

JUDGED_SIZE = 256  # For the same time, short chunks give the standard error more to go by.
SCORED = 239  # The last predictions of a chunk. Its second half alone would take twice as long.
ENDS = "token_embd.weight", "output.weight"


class Text(NamedTuple):
    path: Path
    skipped: int = 32  # Chunks. Refining was tuned on the start of wiki.test.raw.


class Share(NamedTuple):
    """One divergence over another, with the standard error from pairing their chunks."""

    value: float
    error: float


class _MostlyScored(passages.Text):
    def cut(
        self, tokenizer: Tokenizer, size: int, framed: bool, first: int, count: int | None
    ) -> passages.Passages:
        chunks = super().cut(tokenizer, size, framed, first, count)
        return replace(chunks, marks=np.ones((len(chunks), SCORED), bool))


def judged(text: str) -> int:
    """A number of chunks, as an argument. One would give no error."""
    if int(text) < 2:
        raise ValueError(text)
    return int(text)


def share(ours: Sequence[float], theirs: Sequence[float]) -> Share:
    value = sum(ours) / sum(theirs)
    gaps = [our - value * their for our, their in zip(ours, theirs, strict=True)]
    return Share(value, stdev(gaps) / math.sqrt(len(gaps)) / mean(theirs))


class Comparison:
    """For one model."""

    def __init__(self, bench: Bench, name: str) -> None:
        options = bench.options
        self.bench = bench
        self.name = name
        self.model = models.find(name, bench.scratch)
        self.text = ["-f", bench.text(2 * options.chunks * options.ctx_size)]
        self.text += ["-c", options.ctx_size]
        self.calibration = [*self.text, "--chunks", options.chunks]

        # With an entry for the output head, tied or not, which llama-imatrix makes only if asked.
        job = ["-m", self.model, *self.calibration, "--process-output", "--no-ppl"]
        command = [llama_tools.tool("llama-imatrix"), *job, "-t", bench.threads]
        self.matrix = step("imatrix.gguf", lambda path: measure([*command, "-o", path]), *job)
        if not imatrix.load(self.matrix).keys() & set(ENDS):
            raise RuntimeError(f"llama-imatrix made no entry for the head of {name}.")

    def stock(self, kind: str, *options: object) -> Path:
        """llama-quantize's model."""
        job = [*options, "--imatrix", self.matrix, self.model]

        def make(path: Path) -> None:
            measure([llama_tools.tool("llama-quantize"), *job, path, kind, self.bench.threads])

        return step("stock.gguf", make, kind, *job)

    def made(self, tree: Tree, command: str, *options: object) -> Path:
        """The folder in which a command ran on the model. It has what was printed, too."""
        job = [command, self.model, *options]

        def make(folder: Path) -> None:
            folder.mkdir()
            printed = measure(tree.imatrix(*job, "-t", self.bench.threads), folder).printed
            (folder / "summary.json").write_text(printed)

        return step(command, make, tree.root / "imatrix", *job)

    def quantized(self, tree: Tree, *options: object) -> Path:
        return self.made(tree, "quantize", "-o", "model.gguf", *options) / "model.gguf"

    def share(self, text: Text, model: Path, other: Path) -> Share:
        return share(self._divergences(text, model), self._divergences(text, other))

    def _divergences(self, text: Text, model: Path) -> list[float]:
        """For each chunk."""
        chunks = self.bench.options.judged
        part = {"ctx_size": JUDGED_SIZE, "from_chunk": text.skipped, "chunks": chunks}
        threads = self.bench.threads

        def save(path: Path) -> None:
            options = RunOptions.of(part | {"threads": threads})
            scored = _MostlyScored([text.path], None, options.text)
            run_evaluation([self.model], scored, options, save_base=path)

        def evaluate(path: Path) -> None:
            [score] = imatrix.evaluate(base, model, threads=threads).models
            if score.chunks < chunks:
                raise RuntimeError(f"{text.path} has only {score.chunks} chunks to judge on.")
            path.write_text(json.dumps(score.chunk_klds))

        base = step("base", save, self.model, text.path, part, SCORED)
        found: list[float] = json.loads(step("chunks.json", evaluate, base, model).read_bytes())
        return found

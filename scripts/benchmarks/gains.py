"""What the comparisons of quality share: llama.cpp's best model, and a judge of ours against it.

Each model is a step that is kept, so a run that is interrupted goes on where it stopped.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import gguf

import imatrix
from scripts.benchmarks import harness, models
from scripts.benchmarks.harness import Bench, Tree
from scripts.benchmarks.measure import measure
from scripts.benchmarks.steps import step
from tests.support import llama_tools

JUDGED_SIZE = 256  # For the same time, short chunks give the standard error more to go by.
SKIPPED = 32  # Refining was tuned on the start of wiki.test.raw, and on argparse.py.
ENDS = "token_embd.weight", "output.weight"


def add_arguments(parser: argparse.ArgumentParser, types: Sequence[str], chunks: int) -> None:
    add = parser.add_argument
    add("--on", nargs="+", type=harness.existing_file, required=True, help="texts to judge on")
    add("--judged", type=int, choices=range(2, 1000), default=8, metavar="N", help="chunks (8)")
    add("--types", nargs="+", default=types, metavar="TYPE", help=f"({' '.join(types)})")
    harness.add_text_arguments(parser, chunks)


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
        self.ends = [each for each in gguf.GGUFReader(self.model).tensors if each.name in ENDS]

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

    def judge(self, kind: str, stock: Path, contenders: dict[str, Path]) -> None:
        """Adds a row for each contender and text. The error is that of the paired difference."""
        case = f"{self.name}, {kind}"
        for text in self.bench.options.on:
            for name, model in contenders.items():
                before, after, error = self._divergences(text, stock, model)
                row = {"case": case, "contender": name, "text": text.name}
                row |= {"stock_kld": before, "kld": after}
                row |= {"change": after / before - 1, "error": error / before}
                self.bench.rows.append(row)
                harness.say(f"{case}, {name}, on {text.name}: {row['change']:+.0%}")

    def _divergences(self, text: Path, stock: Path, model: Path) -> list[float]:
        chunks = self.bench.options.judged
        passages = {"ctx_size": JUDGED_SIZE, "from_chunk": SKIPPED, "chunks": chunks}
        threads = self.bench.threads

        def save(path: Path) -> None:
            imatrix.evaluate(self.model, files=text, save_base=path, threads=threads, **passages)

        def evaluate(path: Path) -> None:
            result = imatrix.evaluate(base, stock, model, threads=threads)
            before, after = result.models
            path.write_text(json.dumps([before.kld, after.kld, result.differences[0].kld_error]))

        base = step("base", save, self.model, text, passages)
        return json.loads(step("divergences.json", evaluate, base, stock, model).read_bytes())


def add_means(bench: Bench) -> None:
    changes: dict[str, list[float]] = {}
    for row in bench.rows:
        changes.setdefault(row["contender"], []).append(row["change"])
    for name, values in changes.items():
        bench.rows.append({"case": "Mean", "contender": name, "change": mean(values)})
        bench.require(mean(values) < 0, f"{name} gains nothing on the stock models")

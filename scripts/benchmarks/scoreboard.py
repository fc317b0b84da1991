"""The divergence of refined and planned files, as a share of llama-quantize's at the same size.

All sides calibrate on the same text, and are otherwise left to their defaults. A file is `refined`
at the stock types, or also planned: with the embeddings and the head `fixed` at their stock types,
or `free`. `rotated` is `fixed` with --rotate. The embeddings are much of a small model, so `fixed`
shows what to expect from a large one. `of_other` is the share of the divergence of --against.

Every file and every judgement is kept, so a run that is interrupted goes on where it stopped.
"""

import argparse
import collections
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

import gguf

from scripts.benchmarks import arithmetic, gains, harness, models
from scripts.benchmarks.gains import Comparison, Share
from scripts.benchmarks.harness import OURS, Bench, Row, Tree

# At about 2.7, 3.5 and 4.5 bits, and for the large model at 2.7 and 3.7.
SMALL_TYPES = "IQ2_M", "IQ3_S", "Q4_K_S"
TYPES = {
    "granite4-bf16": SMALL_TYPES,
    "granite-bf16": SMALL_TYPES,
    "smollm2_1.7b-bf16": ("IQ2_M", "IQ3_M"),
}
WAYS = "refined", "fixed", "free", "rotated"
CHUNKS = 64
JUDGED_CHUNKS = math.ceil(8000 / gains.SCORED)
CONVERSATIONS = Path(__file__).with_name("conversations.jsonl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, list(TYPES))
    harness.add_text_arguments(parser, CHUNKS)
    add = parser.add_argument
    add("--prose", type=harness.existing_file, required=True, help="such as wiki.test.raw")
    add("--types", nargs="+", metavar="TYPE", help="stock mixtures (by the model)")
    add("--ways", nargs="+", choices=WAYS, default=WAYS)
    add("--measured", type=harness.positive, help="chunks to measure for a plan (its default)")
    add("--judged", type=gains.judged, default=JUDGED_CHUNKS, help="of each text (%(default)s)")
    add("--sums", type=int, default=1000, help="to add up, of which the right ones count (1000)")


def run(bench: Bench, options: argparse.Namespace) -> None:
    texts = {
        "prose": gains.Text(options.prose),
        "code": gains.Text(Path(zipfile.__file__ or "")),
        "conversation": gains.Text(CONVERSATIONS, skipped=0),
    }
    for name in options.models:
        comparison = Comparison(bench, name)
        for kind in options.types or TYPES.get(name, SMALL_TYPES):
            stock = comparison.stock(kind)
            files = dict(_files(comparison, kind, stock))
            if options.sums:
                right = arithmetic.answers(stock, options.sums, bench.threads)
                row = {"case": f"{name}, {kind}", "contender": "llama-quantize"}
                bench.rows.append(row | {"right": mean(right)})
            for (tree, way), file in files.items():
                row = {"case": f"{name}, {kind}", "contender": f"{tree.name}, {way}"}
                shares = {n: comparison.share(text, file, stock) for n, text in texts.items()}
                row |= {n: each.value for n, each in shares.items()}
                row["share"], row["error"] = _mean(list(shares.values()))
                other = files.get((bench.trees[-1], "fixed" if way == "rotated" else way))
                if other and options.against and tree.name == OURS:
                    gaps = [comparison.share(text, file, other) for text in texts.values()]
                    row["of_other"], row["its_error"] = _mean(gaps)
                if options.sums:
                    row |= arithmetic.compared(file, stock, options.sums, bench.threads)
                bench.rows.append(row)
                harness.say(f"{row['case']}, {row['contender']}: {row['share']:.3f}")
    bench.rows += _means(bench.rows)
    for row in bench.rows:
        if "of_other" in row:
            is_worse = row["of_other"] > 1 + 2 * row["its_error"]
            bench.require(not is_worse, f"{row['case']}, {row['contender']} has become worse")


def _files(
    comparison: Comparison, kind: str, stock: Path
) -> Iterator[tuple[tuple[Tree, str], Path]]:
    bench = comparison.bench
    reader = gguf.GGUFReader(stock)
    can_rotate = re.match("llama$|qwen3", reader.fields["general.architecture"].contents())
    pins = [
        f"--tensor-type=^{re.escape(tensor.name)}$={tensor.tensor_type.name}"
        for tensor in reader.tensors
        if tensor.name in gains.ENDS
    ]
    more = {"fixed": pins, "free": [], "rotated": [*pins, "--rotate"]}
    for tree in bench.trees:
        for way in bench.options.ways:
            if way == "rotated" and not (can_rotate and tree.name == OURS):
                continue
            job: list[object] = ["--type", kind]
            if way != "refined":
                measured = _sensitivities(comparison, tree)
                job = ["--size", kind, "--sensitivities", measured, "--no-check", *more[way]]
            file = comparison.quantized(tree, *job, "--refine", *comparison.calibration)
            fits = file.stat().st_size <= stock.stat().st_size + 2048  # Our own keys.
            bench.require(fits, f"the {way} file of {tree.name} is larger than {kind}")
            yield (tree, way), file


def _sensitivities(comparison: Comparison, tree: Tree) -> Path:
    options = comparison.bench.options
    job = ["--size", "8bpw", "-o", "recipe.txt", "--sensitivities", "measured.json", "--no-check"]
    job += [*comparison.text, "--chunks", options.measured or options.chunks]
    return comparison.made(tree, "plan", *job) / "measured.json"


def _mean(shares: Sequence[Share]) -> Share:
    """Their errors are taken as independent."""
    error = math.hypot(*(each.error for each in shares)) / len(shares)
    return Share(mean(each.value for each in shares), error)


def _means(rows: Sequence[Row]) -> list[Row]:
    by_contender = collections.defaultdict(list)
    for row in rows:
        if "share" in row:
            by_contender[row["contender"]].append(row)
    means = []
    for contender, cells in by_contender.items():
        row: Row = {"case": "Mean", "contender": contender}
        for value, error in (("share", "error"), ("of_other", "its_error"), ("more", "more_error")):
            if all(value in cell for cell in cells):
                row[value], row[error] = _mean([Share(c[value], c[error]) for c in cells])
        means.append(row)
    return means

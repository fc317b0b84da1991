"""Times a program that reads every row of `imatrix.activations` against `collect --matmul ggml`.

Then it reads ten times as many chunks, which must take no more memory.
"""

import argparse

from scripts.benchmarks import harness, models
from scripts.benchmarks.harness import OURS, Bench
from scripts.benchmarks.measure import Command, measure

COLLECT = "collect --matmul ggml"
MORE = 10
MOST_GROWTH = 1.05
READER = """
import sys
import imatrix

model, text, size, chunks, threads = sys.argv[1:]
options = {"ctx_size": size, "chunks": chunks, "threads": threads, "matmul": "ggml"}
seen = set()
for batch in imatrix.activations(model, text, **options):
    batch.rows.max()
    seen.add(batch.chunk[-1])
print(len(seen))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["smollm2-bf16"])
    harness.add_text_arguments(parser, chunks=4)
    parser.add_argument("--rounds", type=harness.positive, default=3, help="(%(default)s)")


def run(bench: Bench, options: argparse.Namespace) -> None:
    text = bench.text((MORE * options.chunks + 1) * options.ctx_size)
    tree = bench.trees[0]

    def reader(model: object, chunks: int) -> Command:
        return tree.python("-c", READER, model, text, options.ctx_size, chunks, bench.threads)

    for name in options.models:
        model = models.find(name, bench.scratch)
        job = ["collect", "-m", model, "-f", text, "-o", "imatrix.gguf", "-c", options.ctx_size]
        job += ["-t", bench.threads, "--matmul", "ggml"]
        measure(tree.imatrix(*job, "--chunks", 1), bench.scratch)  # It compiles and digests.
        (bench.scratch / "imatrix.gguf").unlink()
        contenders = {
            OURS: [reader(model, options.chunks)],
            COLLECT: [tree.imatrix(*job, "--chunks", options.chunks)],
        }
        short = bench.race(f"{name}, {options.chunks} × {options.ctx_size}", contenders)[OURS].row

        chunks = MORE * options.chunks
        long = measure(reader(model, chunks))
        private_mb = long.private_bytes / 1e6
        row = {"case": f"{name}, {chunks} × {options.ctx_size}", "contender": OURS}
        bench.rows.append(row | {"seconds": long.seconds, "private_mb": private_mb})
        bench.require(int(long.printed) == chunks, f"{text} has fewer than {chunks} chunks")
        is_flat = private_mb <= MOST_GROWTH * short["private_mb"]
        bench.require(is_flat, f"reading {name} takes more memory with more chunks")

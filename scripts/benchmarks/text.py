"""Times a short `imatrix collect` on a huge corpus of each format, beside a small one."""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scripts.benchmarks import harness, models
from scripts.benchmarks.harness import OURS, Bench
from tests.support.text import write_text

SMALL = 50_000

Writer = Callable[[Path, int], None]  # Of a file of about so many bytes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["smollm2-bf16"])
    parser.add_argument(
        "--megabytes", type=harness.positive, default=1000, help="of the huge one (%(default)s)"
    )
    harness.add_race_arguments(parser)
    parser.add_argument("--no-small", action="store_true", help="leave the small corpora out")


def run(bench: Bench, options: argparse.Namespace) -> None:
    plain = write_text(bench.scratch / "plain.txt", SMALL)
    for name in options.models:
        job = ["collect", "-m", models.find(name, bench.scratch), "-o", "imatrix.gguf"]
        job += ["--chunks", 4, "-c", 64, "--workers", 1, "--matmul", "ggml"]
        bench.warm_up(*job, "-f", plain)
        for kind, (suffix, write) in formats(plain.read_text("utf-8")).items():
            huge = bench.scratch / f"huge{suffix}"
            write(huge, options.megabytes * 1_000_000)
            contenders = bench.each_tree(*job, "-f", huge)
            if not options.no_small:
                small = bench.scratch / f"small{suffix}"
                write(small, SMALL)
                contenders["imatrix on 50 kB"] = bench.each_tree(*job, "-f", small)[OURS]
            bench.race(f"{name}, {options.megabytes} MB of {kind}", contenders)
            huge.unlink()


def formats(text: str) -> dict[str, tuple[str, Writer]]:
    """Each format's suffix and writer, by its description."""
    texts = [text[start : start + 1000] for start in range(0, len(text), 1000)]
    records = [json.dumps({"text": part}) for part in texts]
    chinese = "".join(random.Random(0).choices([chr(0x4E00 + n) for n in range(2000)], k=16_000))

    def parquet(path: Path, size: int) -> None:
        rows = pa.chunked_array([pa.array(texts)] * max(size // len(text.encode()), 1))
        pq.write_table(pa.table({"text": rows}), path, use_dictionary=False, compression="none")

    return {
        "text on one line": (".txt", repeated(text.replace("\n", " "))),
        "Chinese without blanks or punctuation": (".txt", repeated(chinese)),
        "JSON Lines": (".jsonl", repeated("\n".join(records) + "\n")),
        "a JSON array on one line": (".json", repeated(",".join(records) + ",", "[", '""]')),
        "Parquet in one row group": (".parquet", parquet),
    }


def repeated(unit: str, start: str = "", end: str = "") -> Writer:
    def write(path: Path, size: int) -> None:
        block = unit.encode()
        with path.open("wb") as file:
            file.write(start.encode())
            for _ in range(max(size // len(block), 1)):
                file.write(block)
            file.write(end.encode())

    return write

"""What a huge corpus costs a short run, beside a small corpus of the same kind.

Run `python -m scripts.benchmark_text`. It needs room for one corpus in the temporary folder.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scripts.benchmark import cores, processor
from scripts.measure import measure
from tests.support.real_models import prepare
from tests.support.text import write_text

SMALL = 50_000
MEGABYTE = 1_000_000


def repeating(unit: str, start: str = "", end: str = "") -> Callable[[Path, int], None]:
    def write(path: Path, size: int) -> None:
        block = unit.encode()
        with path.open("wb") as file:
            file.write(start.encode())
            for _ in range(max(size // len(block), 1)):
                file.write(block)
            file.write(end.encode())

    return write


def kinds(text: str) -> dict[str, tuple[str, Callable[[Path, int], None]]]:
    """Description -> (suffix, writer of a file of about so many bytes)."""
    texts = [text[start : start + 1000] for start in range(0, len(text), 1000)]
    records = [json.dumps({"text": part}) for part in texts]
    chinese = "".join(random.Random(0).choices([chr(0x4E00 + n) for n in range(2000)], k=16_000))

    def parquet(path: Path, size: int) -> None:
        rows = pa.chunked_array([pa.array(texts)] * max(size // len(text.encode()), 1))
        pq.write_table(pa.table({"text": rows}), path, use_dictionary=False, compression="none")

    return {
        "Text on one line": (".txt", repeating(text.replace("\n", " "))),
        "Chinese without blanks or punctuation": (".txt", repeating(chinese)),
        "JSON Lines": (".jsonl", repeating("\n".join(records) + "\n")),
        "JSON array on one line": (".json", repeating(",".join(records) + ",", "[", '""]')),
        "Parquet in one row group": (".parquet", parquet),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the large corpus")
    parser.add_argument("--repeats", type=int, default=3, help="runs, whose median is shown")
    options = parser.parse_args()
    command = [sys.executable, "-m", "imatrix", "collect", "-m", prepare("smollm2-bf16")]
    command += ["--chunks", 4, "-c", 64, "--workers", 1, "--matmul", "ggml"]
    print(f"{cores()} cores of {processor()}\n")
    print(f"| Corpus | 50 kB | {options.megabytes} MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        text = write_text(scratch / "text", SMALL).read_text(encoding="utf-8")
        for name, (suffix, write) in kinds(text).items():
            corpus, cells = scratch / f"corpus{suffix}", []
            for size in (SMALL, options.megabytes * MEGABYTE):
                write(corpus, size)
                job = [*command, "-f", corpus, "-o", scratch / "imatrix.gguf"]
                runs = [measure(job) for _ in range(options.repeats)]
                corpus.unlink()
                cell = f"{statistics.median(run.seconds for run in runs):.1f} s"
                if peaks := [run.peak_bytes for run in runs if run.peak_bytes]:
                    cell += f", {max(peaks) / MEGABYTE:.0f} MB"
                cells.append(cell)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

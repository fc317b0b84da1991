"""Times `imatrix collect --max-memory` against a run without a limit. It needs Linux.

The timed runs find the model in the page cache, and their peak includes loading it. One more run
gives the peak once it is loaded, and the bytes read from disk as a multiple of the file's size.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.benchmarks import harness, models
from scripts.benchmarks.collect import OUTPUT, add_distances
from scripts.benchmarks.harness import OURS, Bench, Row
from scripts.benchmarks.measure import Command

LOADED = b"does not fit"  # What imatrix says when it begins to run a model in parts.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_argument(parser, ["granite-bf16"])
    parser.add_argument("--max-memory", default="800M", help="(%(default)s)")
    harness.add_text_arguments(parser, chunks=12)
    harness.add_race_arguments(parser)


def run(bench: Bench, options: argparse.Namespace) -> None:
    text = bench.text(options.chunks * options.ctx_size)
    for name in options.models:
        model = models.find(name, bench.scratch)
        job = ["collect", "-m", model, "-f", text, "-o", OUTPUT, "-c", options.ctx_size]
        bench.warm_up(*job, "--chunks", 1)
        job += ["--chunks", options.chunks]
        streamed = bench.each_tree(*job, "--max-memory", options.max_memory)
        contenders = streamed | {"imatrix without a limit": bench.each_tree(*job)[OURS]}
        results = bench.race(f"{name} in {options.max_memory}", contenders)
        add_distances(bench, results)
        for tree, [command] in streamed.items():
            with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
                results[tree].row |= from_disk(command, model, Path(folder))


def from_disk(command: Command, model: Path, folder: Path) -> Row:
    """The page cache is emptied whenever a window is in place, as if no memory were spare."""
    evict(model)
    log = folder / "log"
    words = [str(word) for word in command]
    read: dict[int, int] = {}
    peak = previous = steady = while_loading = 0
    with log.open("wb") as file, psutil.Popen(words, stdout=file, stderr=file, cwd=folder) as root:
        while root.poll() is None:
            time.sleep(0.1)
            with suppress(psutil.Error):
                workers = root.children(recursive=True)
                read |= {worker.pid: worker.io_counters().read_bytes for worker in workers}
                if LOADED not in log.read_bytes():
                    while_loading = sum(read.values())
                    continue
                now = sum(process.memory_full_info().pss for process in [root, *workers])
                steady = steady + 1 if abs(now - previous) < 0.02 * now else 0
                peak = max(peak, now)
                previous = now
                if steady == 5:
                    evict(model)
    if root.returncode:
        raise RuntimeError(log.read_text(errors="replace"))
    if LOADED not in log.read_bytes():
        raise RuntimeError(f"{model} was not streamed; give a smaller --max-memory.")
    size = model.stat().st_size
    return {
        "loaded_mb": peak / 1e6,
        "read_to_load": while_loading / size,
        "read_in_all": sum(read.values()) / size,
    }


def evict(path: Path) -> None:
    """Drops from the page cache whatever part of a file nobody has mapped."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

"""Compares a run under --max-memory with an unrestricted one: time, memory, reading and sums.

Usage: python -m scripts.benchmark_streaming [--text FILE]. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

import imatrix
from imatrix.tools.compare import compare
from scripts.measure import measure
from tests.support.real_models import prepare
from tests.support.text import write_text


def evict(path: Path) -> None:
    """Drops from the page cache whatever part of a file nobody has mapped."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def watch(command: list[object], model: Path) -> tuple[int, int, int]:
    """The peak PSS once loaded, and the bytes read from disk while loading and in all.

    The page cache is emptied whenever a window is in place, as if no memory were spare.
    """
    evict(model)
    loaded, peak, before, read, while_loading = threading.Event(), 0, 0, {}, 0
    with subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as run:
        listener = threading.Thread(
            target=lambda: [loaded.set() for line in run.stderr if b"does not fit" in line]
        )
        listener.start()
        root, steady = psutil.Process(run.pid), 0
        while run.poll() is None:
            time.sleep(0.1)
            with suppress(psutil.Error):
                tree, was_loaded = [root, *root.children(recursive=True)], loaded.is_set()
                read |= {process.pid: process.io_counters().read_bytes for process in tree[1:]}
                if not was_loaded:
                    while_loading = sum(read.values())
                    continue
                now = sum(process.memory_full_info().pss for process in tree)
                steady = steady + 1 if abs(now - before) < 0.02 * now else 0
                peak, before = max(peak, now), now
                if steady == 5:
                    evict(model)
        listener.join()
    if run.returncode or not loaded.is_set():
        sys.exit("The run failed, or was not streamed.")
    return peak, while_loading, sum(read.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="granite-bf16")
    parser.add_argument("--budget", default="800M")
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--text", type=Path)
    options = parser.parse_args()
    model = prepare(options.model)
    with tempfile.TemporaryDirectory() as scratch:
        text = options.text or write_text(Path(scratch, "text.txt"), 3000 * options.chunks)
        free = [sys.executable, "-m", "imatrix", "collect", "-m", model, "-f", text]
        free += ["-o", Path(scratch, "out.gguf"), "--chunks", options.chunks]
        held = [*free, "--max-memory", options.budget]

        peak, loading, read = watch(held, model)
        size = model.stat().st_size
        print(f"Peak PSS once loaded: {peak / 2**20:.0f}M of {options.budget}")
        print(f"Read from disk: {loading / size:.2f}× the file to load, {read / size:.2f}× in all")

        measure([*free, "--chunks", 1, "-c", 16])  # Back into the page cache.
        seconds = [measure(command).seconds for command in (held, free)]
        print(f"Time: {seconds[0]:.1f} s / {seconds[1]:.1f} s = {seconds[0] / seconds[1]:.2f}×")

        runs = [
            imatrix.collect(model, text, chunks=2, ctx_size=128, matmul="ggml", max_memory=budget)
            for budget in (options.budget, None)
        ]
        print(f"Largest distance with --matmul ggml: {compare(*runs).max_distance:.1e}")


if __name__ == "__main__":
    main()

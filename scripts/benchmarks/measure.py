"""A command's time, and the peak memory of all its processes together."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import psutil

from imatrix.shell import command_line

POLL_SECONDS = 0.2
CHANGE = 0.005

Command = Sequence[object]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    core_seconds: float
    peak_bytes: int
    """Proportional set size, which counts a shared page once. It is 0 except on Linux."""
    private_bytes: int
    """The peak without the files that are mapped."""
    printed: str
    log: str


def measure(command: Command, folder: Path | None = None) -> Measurement:
    """Runs a command in `folder`. If it fails, that is a RuntimeError with the end of its log."""
    words = [str(word) for word in command]
    finished = Event()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as printed,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        ThreadPoolExecutor(1) as pool,
    ):
        core_start = _childrens_seconds()
        start = time.perf_counter()
        with subprocess.Popen(words, stdout=printed, stderr=log, cwd=folder) as process:
            watcher = pool.submit(_watch, psutil.Process(process.pid), finished)
            try:
                status = process.wait()
            finally:
                finished.set()
        seconds = time.perf_counter() - start
        core_seconds = _childrens_seconds() - core_start
        printed.seek(0)
        log.seek(0)
        if status:
            last_words = log.read()[-4000:]
            raise RuntimeError(f"{command_line([words])} ended with status {status}:\n{last_words}")
        return Measurement(seconds, core_seconds, *watcher.result(), printed.read(), log.read())


def _childrens_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _watch(root: psutil.Process, finished: Event) -> tuple[int, int]:
    # Proportional size costs a walk over every page, resident size a few counters. Only pages of
    # files are shared, so the first is read only when their number has changed.
    if sys.platform != "linux":
        return 0, 0
    peak = private_peak = mapped = proportional = 0
    everyone: list[int] = []
    tree: set[psutil.Process] = set()
    while not finished.wait(POLL_SECONDS):
        with suppress(psutil.NoSuchProcess):
            # Finding children reads a file for every process on the machine; listing them does not.
            pids = psutil.pids()
            if pids != everyone:
                tree = {root, *root.children(recursive=True)}
                everyone = pids
            sizes = [process.memory_info() for process in tree]
            if abs(sum(size.shared for size in sizes) - mapped) > CHANGE * mapped:
                sizes = [process.memory_full_info() for process in tree]
                mapped = sum(size.shared for size in sizes)
                proportional = sum(size.pss - (size.rss - size.shared) for size in sizes)
            private = sum(size.rss - size.shared for size in sizes)
            peak = max(peak, proportional + private)
            private_peak = max(private_peak, private)
    return peak, private_peak

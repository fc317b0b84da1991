"""A command's wall time, and the peak memory of all its processes together."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Event

import psutil

POLL_SECONDS = 0.2
CHANGE = 0.005


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int | None
    """Proportional set size, which counts a shared page once. Only Linux reports it."""
    sampling_seconds: float
    """The processor time that watching the memory took from the machine."""


def measure(command: Sequence[object], counts: Callable[[], bool] = lambda: True) -> Measurement:
    """Memory is watched only while `counts` says so."""
    words = [str(word) for word in command]
    finished = Event()
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1) as pool:
        start = time.perf_counter()
        with subprocess.Popen(words, stdout=log, stderr=log) as process:
            watcher = pool.submit(_watch, psutil.Process(process.pid), finished, counts)
            try:
                status = process.wait()
            finally:
                finished.set()
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            last_words = log.read()[-4000:].decode(errors="replace")
            raise RuntimeError(f"{' '.join(words)} ended with status {status}:\n{last_words}")
        return Measurement(seconds, *watcher.result())


def _watch(
    root: psutil.Process, finished: Event, counts: Callable[[], bool]
) -> tuple[int | None, float]:
    # Proportional size costs a walk over every page, resident size a few counters. Only pages of
    # files are shared, so the first is read only when their number has changed.
    if sys.platform != "linux":
        return None, 0.0
    peak, mapped, proportional, everyone, tree = 0, 0, 0, [], set()
    while not finished.wait(POLL_SECONDS):
        if not counts():
            continue
        with suppress(psutil.NoSuchProcess):
            # Finding children reads a file for every process on the machine; listing them does not.
            if (pids := psutil.pids()) != everyone:
                tree, everyone = {root, *root.children(recursive=True)}, pids
            sizes = [process.memory_info() for process in tree]
            if abs(sum(size.shared for size in sizes) - mapped) > CHANGE * mapped:
                sizes = [process.memory_full_info() for process in tree]
                mapped = sum(size.shared for size in sizes)
                proportional = sum(size.pss - (size.rss - size.shared) for size in sizes)
            peak = max(peak, proportional + sum(size.rss - size.shared for size in sizes))
    return peak, time.thread_time()

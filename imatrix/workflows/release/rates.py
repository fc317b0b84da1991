"""How fast this machine does the few things that a release's time is made of.

They are measured once, in about two seconds, and kept in the cache.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from imatrix.options.engine import EngineOptions
from imatrix.options.run import Launch
from imatrix.store import cache
from imatrix.store.outputs import nearest_existing
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.workflows.release.stopwatch import Stopwatch

_VERSION = 1
_WRITTEN_BYTES = 32 << 20


class TypeRates(NamedTuple):
    """Core-seconds for a tensor type."""

    product: float  # For a multiply-add, by the fastest way.
    engine_product: float  # The same by llama.cpp itself.
    encoding: float  # For a weight.
    refining: float  # For a weight, once its correlations are factored.


class Rates(NamedTuple):
    """Seconds for one of each thing, on one core while all are busy."""

    process: float  # Starting a worker.
    float_product: float  # A multiply-add in float32.
    types: dict[str, TypeRates]
    table: float  # Building IQ3_XXS's table, as each process must before it encodes.
    device_product: float | None  # A multiply-add on the whole device, if one is used.
    device_byte: float  # Sending it there.
    written_byte: float = 0  # Writing it to the release's disk, and taking its digest.


def measured(
    build: str, launch: Launch, cores: int, device: EngineOptions | None, folder: Path
) -> Rates:
    """With the options that choose a `device`, that is measured too."""
    place = nearest_existing(folder)
    chosen = device and (device.device, device.rpc, device.split_mode, device.main_gpu)
    entry = cache.entry("rates", _VERSION, build, cores, chosen, place.stat().st_dev)
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        known = Rates(*json.loads(entry.read_text("ascii")))
        return known._replace(types={name: TypeRates(*each) for name, each in known.types.items()})
    stopwatch: Remote[Stopwatch] = Remote("imatrix.workflows.release.stopwatch:Stopwatch", launch)
    with stopwatch:
        rates = stopwatch.call(lambda it: it.rates(cores, device))
    with contextlib.suppress(OSError):  # A full disk is refused later, and is measured next time.
        rates = rates._replace(written_byte=_writing(place))
        with cache.filling(entry) as file:
            file.write_text(json.dumps(rates), "ascii")
    return rates


def _writing(folder: Path) -> float:
    block = os.urandom(1 << 20)  # Some file systems compress.
    digest = hashlib.sha256()
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        started = time.perf_counter()
        for _ in range(_WRITTEN_BYTES // len(block)):
            file.write(block)
            digest.update(block)
        os.fsync(file.fileno())
        return (time.perf_counter() - started) / _WRITTEN_BYTES

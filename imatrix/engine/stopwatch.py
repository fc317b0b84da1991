"""In a worker: how long the engine takes over each type's weights while it generates a token."""

import contextlib
import json
import time
from collections.abc import Callable

import numpy as np

from imatrix import families
from imatrix.engine.abi import library
from imatrix.engine.abi.bench import Bench
from imatrix.engine.abi.blocks import type_number
from imatrix.engine.abi.devices import Device, available
from imatrix.engine.abi.operations import Unfit
from imatrix.engine.abi.tensor import Tensor, fill
from imatrix.engine.model import devices
from imatrix.errors import EngineError
from imatrix.ggml_types import F32
from imatrix.options.engine import EngineOptions
from imatrix.store import cache

_METHOD = 1
_TYPES = (*families.ALL, "F16", "BF16")
_WEIGHTS_A_THREAD = 1 << 24
_MOST_WEIGHTS = 1 << 26  # All types together then take about 1.2 GB.
_ROWS_AT_ONCE = 64  # Every repacked layout divides so many.
_ROUNDS = 15
_IDLE = "idle"


class Stopwatch:
    def __init__(self) -> None:
        library.start()

    def rates(
        self, columns: int, weights: int, options: EngineOptions, threads: int
    ) -> tuple[str, dict[str, float]]:
        """Where it timed a model of that many weights, and the seconds for a byte of each type.

        A type that the engine repacks is there a second time, as "Q4_K repacked". They are measured
        once, so that a machine's plans agree with each other.
        """
        device = None
        if options.n_gpu_layers != 0:
            device = next(iter(devices.chosen(available(options.rpc), options)), None)
        place = "this CPU"
        most = min(threads * _WEIGHTS_A_THREAD, _MOST_WEIGHTS)
        if device:
            place = device.description
            most = _MOST_WEIGHTS
        rows = _ROWS_AT_ONCE * max(4, min(weights, most) // columns // _ROWS_AT_ONCE)
        path = cache.entry("speeds", _METHOD, library.identity(), place, threads, columns, rows)
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            known = {kind: float(rate) for kind, rate in json.loads(path.read_text()).items()}
            if "Q8_0" in known and all(0 < rate < 1 for rate in known.values()):
                return place, known
        try:
            rates = _measured(device, threads, columns, rows)
        except Unfit as cause:
            raise EngineError(f"The types cannot be timed: {cause}; add --device none.") from None
        with contextlib.suppress(OSError), cache.filling(path) as file:
            file.write_text(json.dumps(rates))
        return place, rates


def _measured(device: Device | None, threads: int, columns: int, rows: int) -> dict[str, float]:
    """The types take turns, so each one's weights have left the caches before they are read again.

    Of each, the best time counts, since other work on the machine comes and goes.
    """
    random = np.random.default_rng(0)
    # Any codes take the same time, and encoding would take seconds. With the high byte of each
    # pair in this range, every scale is an ordinary number.
    pattern = random.integers(0x2000, 0x4000, 1 << 16, np.uint16).view(np.uint8)
    runs: dict[str, Callable[[], object]] = {}
    sizes = {}
    with Bench(device.handle if device else None, threads) as bench:
        token = bench.holding(F32, random.standard_normal((1, columns), np.float32))

        def add(label: str, weight: Tensor) -> bool:
            node = bench.node("ggml_mul_mat", weight, token)
            if not bench.supports(node):
                return False
            fill(weight, np.resize(pattern, weight.nbytes))
            runs[label] = bench.runner(node)
            sizes[label] = weight.nbytes
            return True

        if not add(_IDLE, bench.tensor(type_number("Q8_0"), (columns, 1))):
            raise Unfit(f"{bench.name} multiplies no quantized weights")
        repacking = [] if device else list(bench.repacking_buffer_types())
        for kind in _TYPES:
            add(kind, bench.tensor(type_number(kind), (columns, rows)))
            for buffer in repacking:
                weight = bench.tensor(type_number(kind), (columns, rows), buffer)
                if add(f"{kind} repacked", weight):
                    break
        rounds = [{label: _seconds(run) for label, run in runs.items()} for _ in range(_ROUNDS)]
    best = {label: min(one[label] for one in rounds) for label in runs}
    idle = best.pop(_IDLE)  # What it takes to start a graph, which a model pays only once.
    rates = {label: max(took - idle, took / 4) / sizes[label] for label, took in best.items()}
    # The CPU takes over what a device lacks, which is slower than anything that it has.
    return dict.fromkeys(_TYPES, 10 * max(rates.values())) | rates


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    if run():
        raise Unfit("the device failed to compute")
    return time.perf_counter() - start

"""In a worker: measures the rates of rates.py."""

import contextlib
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from imatrix import families
from imatrix.encode import gptq
from imatrix.engine.abi import library
from imatrix.engine.abi.devices import available
from imatrix.engine.abi.operations import Operations, Unfit
from imatrix.engine.abi.tensor import elements
from imatrix.engine.compute import tuning
from imatrix.engine.compute.k_quants import codec
from imatrix.engine.model import devices
from imatrix.ggml_types import F16, F32, TENSOR_TYPES
from imatrix.options.engine import EngineOptions
from imatrix.workflows.release.rates import Rates, TypeRates

# The other types with a codebook take up to ten seconds to build their tables.
_TYPES = ("F32", "F16", "BF16", "IQ3_XXS", *sorted(set(families.ALL) - set(families.CODEBOOKS)))
_COLUMNS = 512
_CHAIN = 8  # Products on a device, beyond the one that comes with sending the weight.
_ENOUGH = 0.05  # Seconds on a device, after which no larger product is tried.

# The process's time leaves out that of other programs. Windows counts it too coarsely.
_clock = time.perf_counter if sys.platform == "win32" else time.process_time


class Stopwatch:
    def __init__(self) -> None:
        library.start()
        self._started_in = time.process_time()
        random = np.random.default_rng(0)
        self._values = random.standard_t(5, (_COLUMNS, _COLUMNS)).astype(np.float32)
        self._importance = np.exp(random.standard_normal(_COLUMNS, np.float32))

    def rates(self, cores: int, device: EngineOptions | None) -> Rates:
        table = self._table()
        alone = _least(self._multiply)
        # Two threads of one core are slower each, and so is a processor that is warm.
        crowding = max(1.0, self._multiplying_together(cores) / alone)
        device_product, device_byte = self.on_device(device)
        return Rates(
            process=self._started_in,
            float_product=crowding * alone / _COLUMNS**3,
            types={name: self._of_type(TENSOR_TYPES[name], crowding) for name in _TYPES},
            table=table,
            device_product=device_product,
            device_byte=device_byte,
        )

    def on_device(self, options: EngineOptions | None) -> tuple[float | None, float]:
        """The seconds for a multiply-add, and for sending a byte."""
        chosen = devices.chosen(available(options.rpc), options) if options else []
        if not chosen:
            return None, 0
        with contextlib.suppress(Unfit), Operations(chosen[0].handle) as ops:
            for size in (128, 256, 512, 1024, 2048, 4096):
                once, chained = _timed(ops, size)
                if chained > _ENOUGH:
                    break
            product = max(chained - once, chained / 10) / _CHAIN
            # The weight is sent, and rows of half its bytes go each way.
            return product / (size**3 / 4), max(once - product, 0) / (4 * size**2)
        return None, 0

    def _multiply(self, _: object = None) -> None:
        np.matmul(self._values, self._values)

    def _multiplying_together(self, cores: int) -> float:
        if sys.platform == "win32":
            return 0
        jobs = range(4 * cores)
        with ThreadPoolExecutor(cores) as pool:
            return _least(lambda: list(pool.map(self._multiply, jobs))) / len(jobs)

    def _table(self) -> float:
        """Some builds make it on all cores, and other programs may hold it up."""
        wall = time.perf_counter()
        own = _clock()
        codec(TENSOR_TYPES["IQ3_XXS"]).encode(self._values[:1], self._importance)
        return min(time.perf_counter() - wall, _clock() - own)

    def _of_type(self, kind: int, crowding: float) -> TypeRates:
        sample = tuning.Sample(kind, columns=1024, features=256, experts=0, rows=128)
        products = sample.columns * sample.features * sample.rows
        seconds = tuning.timings(sample)
        to = codec(kind)
        weights = self._values[:32]
        encoding = _least(lambda: to.encode(weights, self._importance)) / weights.size
        refining = encoding
        if to.size > 1:
            feedback = gptq.prepare(self._values.T @ self._values, _COLUMNS, to.size)
            blocks = gptq.diagonal_blocks(feedback, kind)
            more = self._values[:96]
            refining = _least(lambda: gptq.quantize(more, feedback, to, blocks), 1) / more.size
        return TypeRates(
            product=crowding * min(seconds.values()) / products,
            engine_product=crowding * seconds.get("repacked", seconds["ggml"]) / products,
            encoding=crowding * encoding,
            refining=crowding * refining,
        )


def _timed(ops: Operations, size: int) -> tuple[float, float]:
    """The seconds for sending a square weight and multiplying by it once, and for a whole chain."""
    weight = np.full((size, size), 1 / size, np.float16)
    x = np.ones((size // 4, size), np.float32)

    def chain(length: int) -> None:
        ops.begin()
        matrix = ops.given(F16, weight)
        rows = ops.given(F32, x)
        for _ in range(length):
            rows = ops.mul_mat(matrix, rows)
        ops.compute(rows)
        elements(rows)  # A remote device answers only once it is done.

    once = _least(lambda: chain(1), 2, time.perf_counter)
    return once, _least(lambda: chain(1 + _CHAIN), 2, time.perf_counter)


def _least(run: Callable[[], object], times: int = 3, clock: Callable[[], float] = _clock) -> float:
    found = []
    for _ in range(times):
        started = clock()
        run()
        found.append(clock() - started)
    return min(found)

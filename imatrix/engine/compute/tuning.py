"""Times each matmul backend on this machine, for the weights that a model has."""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from imatrix.engine.abi import library
from imatrix.engine.abi.bench import Bench, encode
from imatrix.engine.abi.blocks import blocks_of
from imatrix.engine.abi.tensor import INPUT, Tensor, elements, fill, rows
from imatrix.engine.compute import attention, kernel, matmul
from imatrix.engine.graph.record import weight_kind
from imatrix.engine.graph.routing import route
from imatrix.ggml_types import BF16, F16, F32, I32
from imatrix.store import cache

Run = Callable[[], object]

_MARGIN = 0.95  # The engine keeps a weight unless another backend is clearly faster.
# The process's time leaves out that of other programs, and has that of a BLAS library's own
# threads, such as Accelerate's. Windows counts it too coarsely.
_clock = time.perf_counter if sys.platform == "win32" else time.process_time


class Sample(NamedTuple):
    """A typical multiplication by one kind of weight, small enough to time in milliseconds."""

    type: int
    columns: int
    features: int
    experts: int  # 0 for a dense weight.
    rows: int  # For each matrix.


def choose(
    samples: Sequence[tuple[Sample, float]], asked: str, repack: bool
) -> tuple[dict[str, str], bool]:
    """The backend for each kind of weight, and whether the engine with repacked weights beats them.

    Each sample comes with its part of the model's work. Only "auto" is decided by the clock.
    """
    if asked in ("auto", "narrow"):
        _compile({sample.type for sample, _ in samples})
    chosen = {}
    best = 0.0
    repacked = 0.0
    for sample, work in samples:
        kind = weight_kind(sample.type, bool(sample.experts))
        if asked == "narrow":
            chosen[kind] = matmul.narrowest(sample.type)
            continue
        if asked != "auto":
            chosen[kind] = asked if blocks_of(sample.type).decodable else "ggml"
            continue
        seconds = timings(sample)
        engine = seconds.pop("repacked", seconds["ggml"])
        chosen[kind] = _fastest(seconds)
        repeats = work / (sample.columns * sample.features * sample.rows * max(sample.experts, 1))
        best += repeats * seconds[chosen[kind]]
        repacked += repeats * engine
    repack = repack and repacked < _MARGIN * best
    if repack:
        chosen = dict.fromkeys(chosen, "ggml")
    if asked == "kernel":
        matmul.require_kernel()
        chosen[attention.KIND] = "kernel"
    elif asked == "narrow" and kernel.load():
        chosen[attention.KIND] = attention.backends()[-1]
    elif asked == "auto" and kernel.load():
        seconds = _remembered(attention.KIND, attention.backends(), _time_attention)
        chosen[attention.KIND] = _fastest(seconds)
    return chosen, repack


def _compile(types: set[int]) -> None:
    """The kernels that will be asked for, side by side: on a new machine, each takes seconds."""
    wanted: list[tuple[str, ...]] = [(), ("INT16",)]
    if BF16 in types:
        wanted.append(("BF16",))
    if any(blocks_of(kind).size > 1 for kind in types):
        wanted.append(("INT8",))
    with ThreadPoolExecutor(len(wanted)) as threads:
        list(threads.map(lambda defines: kernel.load(*defines), wanted))


def _fastest(seconds: dict[str, float]) -> str:
    return min(seconds, key=lambda name: seconds[name] * (_MARGIN if name == "ggml" else 1))


def timings(sample: Sample) -> dict[str, float]:
    """Seconds on one core for each backend."""
    backends = matmul.backends(sample.type)
    return _remembered(tuple(sample), backends, functools.partial(_time_matmul, sample, backends))


def _remembered(
    key: object, backends: list[str], measure: Callable[[Bench], dict[str, float]]
) -> dict[str, float]:
    """Measured once, so that a machine's runs agree with each other."""
    engine = library.identity()
    path = cache.entry("timings", key, backends, engine, np.__version__, kernel.SOURCE)
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        known = {backend: float(value) for backend, value in json.loads(path.read_text()).items()}
        if "ggml" in known and known.keys() <= {"ggml", "repacked", *backends}:
            return known
    with Bench() as bench:
        seconds = measure(bench)
    with contextlib.suppress(OSError), cache.filling(path) as file:
        file.write_text(json.dumps(seconds))
    return seconds


def _time_matmul(sample: Sample, backends: list[str], bench: Bench) -> dict[str, float]:
    random = np.random.default_rng(0)
    matrices = max(sample.experts, 1)
    values = random.standard_normal((sample.rows, 1, sample.columns), np.float32)
    # A few rows are repeated, since some types encode slowly.
    pattern = encode(sample.type, random.standard_normal((8, sample.columns), np.float32))

    def build(buffer_type: int | None) -> Tensor | None:
        weight = bench.tensor(sample.type, (sample.columns, sample.features, matrices), buffer_type)
        if sample.experts:
            ids = np.tile(np.arange(matrices, dtype=np.int32), (sample.rows, 1))
            sources = bench.holding(F32, values), bench.holding(I32, ids)
            node = bench.node("ggml_mul_mat_id", weight, *sources)
        else:
            node = bench.node("ggml_mul_mat", weight, bench.holding(F32, values[:, 0]))
        if not bench.supports(node):
            return None
        fill(weight, np.resize(pattern, weight.nbytes))
        return node

    node = build(None)
    multiplier = matmul.Multiplier(1)
    assert node
    engine = {"ggml": bench.runner(node)}
    if repacked := next(filter(None, map(build, bench.repacking_buffer_types())), None):
        engine["repacked"] = bench.runner(repacked)

    def by_us(backend: str) -> None:
        multiplier.multiply(backend, node, rows(node.source(1)), route(node))

    return _race(node, engine, {backend: functools.partial(by_us, backend) for backend in backends})


def _time_attention(bench: Bench) -> dict[str, float]:
    tokens = 512
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((heads, tokens, 128), np.float32) for heads in (2, 1, 1))
    mask = bench.holding(F16, np.triu(np.full((tokens, tokens), -np.inf), 1))
    mask.flags |= INPUT
    sources = bench.holding(F32, q), bench.holding(F16, k), bench.holding(F16, v), mask
    node = bench.node("ggml_flash_attn_ext", *sources, 0.1, 0.0, 0.0)
    spans = attention.spans(node)
    assert spans is not None
    attend = functools.partial(attention.attend, node, spans, matmul.Multiplier(1))
    ours: dict[str, Run] = {way: functools.partial(attend, way) for way in attention.backends()}
    return _race(node, {"ggml": bench.runner(node)}, ours)


def _race(node: Tensor, engine: dict[str, Run], ours: dict[str, Run]) -> dict[str, float]:
    engine["ggml"]()
    expected = elements(node).copy()
    runs = dict(engine)
    for backend, run in ours.items():
        elements(node)[:] = 0
        run()
        # A backend that a compiler or a CPU gets wrong must never win.
        if np.abs(elements(node) - expected).sum() < 0.03 * np.abs(expected).sum():
            runs[backend] = run
    # In turns, and the best of each, since other work on the machine comes and goes.
    rounds = [{backend: _seconds(run) for backend, run in runs.items()} for _ in range(6)]
    return {backend: min(one[backend] for one in rounds) for backend in runs}


def _seconds(run: Run) -> float:
    start = _clock()
    run()
    return _clock() - start

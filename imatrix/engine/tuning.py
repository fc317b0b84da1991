"""Times each way of multiplying on this machine, for the weights that a model has."""

import contextlib
import ctypes
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from imatrix.engine import cache, kernel, library, matmul
from imatrix.engine.graph import weight_kind
from imatrix.engine.hook import route
from imatrix.engine.library import function
from imatrix.engine.tensor import F32, I32, Tensor, arena, at, elements, fill, new_tensor, rows

_MARGIN = 0.95  # The engine keeps a weight unless another way is clearly faster.


class Sample(NamedTuple):
    """A typical multiplication by one kind of weight, small enough to time in milliseconds."""

    type: int
    columns: int
    features: int
    experts: int  # 0 for a dense weight.
    rows: int  # For each matrix.


def _call(name: str, *pointers: int | None) -> int:
    return int(function(name, c_void_p, *[c_void_p] * len(pointers))(*pointers) or 0)


def choose(
    samples: Sequence[tuple[Sample, float]], asked: str, repack: bool
) -> tuple[dict[str, str], bool]:
    """The way for each kind of weight, and whether the engine with repacked weights beats them.

    Each sample comes with its part of the model's work. Only "auto" is decided by the clock.
    """
    chosen, best, repacked = {}, 0.0, 0.0
    for sample, work in samples:
        kind = weight_kind(sample.type, bool(sample.experts))
        if asked != "auto":
            chosen[kind] = asked if matmul.encoding(sample.type) else "ggml"
            continue
        seconds = timings(sample)
        engine = seconds.pop("repacked", seconds["ggml"])
        chosen[kind] = min(
            seconds, key=lambda way: seconds[way] * (_MARGIN if way == "ggml" else 1)
        )
        repeats = work / (sample.columns * sample.features * sample.rows * max(sample.experts, 1))
        best += repeats * seconds[chosen[kind]]
        repacked += repeats * engine
    if asked == "kernel":
        matmul.require_kernel()
    if repack and repacked < _MARGIN * best:
        return dict.fromkeys(chosen, "ggml"), True
    return chosen, False


def timings(sample: Sample) -> dict[str, float]:
    """Seconds on one core for each way. Remembered, so that a machine's runs agree."""
    ways = matmul.ways(sample.type, sample.columns)
    build = library.llama.llama_print_system_info(), _engine_version(), np.__version__
    path = cache.entry("timings", tuple(sample), ways, build, kernel.SOURCE.read_bytes())
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        known = {way: float(value) for way, value in json.loads(path.read_text()).items()}
        if "ggml" in known and known.keys() <= {"ggml", "repacked", *ways}:
            return known
    seconds = _measure(sample, ways)
    with contextlib.suppress(OSError), cache.filling(path) as file:
        file.write_text(json.dumps(seconds))
    return seconds


def _engine_version() -> bytes:
    return bytes(function("ggml_commit", c_char_p)() + function("ggml_version", c_char_p)())


def _measure(sample: Sample, ways: list[str]) -> dict[str, float]:
    library.start()
    device = function("ggml_backend_dev_by_type", c_void_p, c_int)(0)  # The CPU.
    with contextlib.ExitStack() as stack:
        backend = _call("ggml_backend_dev_init", device, None)
        stack.callback(_call, "ggml_backend_free", backend)
        ctypes.CFUNCTYPE(None, c_void_p, c_int)(_extension(device, "set_n_threads"))(backend, 1)
        build = functools.partial(_matmul, stack, backend, sample)
        node, by_engine = build(_call("ggml_backend_dev_buffer_type", device))
        runs = {"ggml": by_engine}
        for buffer_type in _repacking_buffer_types(device):
            with contextlib.suppress(LookupError):
                runs.setdefault("repacked", build(buffer_type)[1])
        by_engine()
        expected = elements(node).copy()
        multiplier = matmul.Multiplier(1)

        def by_us(way: str) -> None:
            multiplier.multiply(way, node, rows(node.source(1)), route(node))

        for way in ways:
            elements(node)[:] = 0
            by_us(way)
            # A way that a compiler or a CPU gets wrong must never win.
            if np.abs(elements(node) - expected).sum() < 0.03 * np.abs(expected).sum():
                runs[way] = functools.partial(by_us, way)
        # In turns, and the best of each, since other work on the machine comes and goes.
        rounds = [{way: _seconds(run) for way, run in runs.items()} for _ in range(4)]
    return {way: min(one[way] for one in rounds) for way in runs}


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _extension(device: int, name: str) -> int:
    lookup = function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return int(
        lookup(_call("ggml_backend_dev_backend_reg", device), b"ggml_backend_" + name.encode())
    )


def _repacking_buffer_types(device: int) -> Iterator[int]:
    listing = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)
    types = listing(_extension(device, "dev_get_extra_bufts"))(device)
    yield from iter(iter(types).__next__, None) if types else ()


def _matmul(
    stack: contextlib.ExitStack, backend: int, sample: Sample, buffer_type: int
) -> tuple[Tensor, Callable[[], object]]:
    """A node over random numbers, and the engine's way to compute it."""
    weights, context = stack.enter_context(arena()), stack.enter_context(arena())
    matrices = max(sample.experts, 1)
    weight = new_tensor(weights, sample.type, sample.columns, sample.features, matrices)
    if sample.experts:
        x = new_tensor(context, F32, sample.columns, 1, sample.rows)
        ids = new_tensor(context, I32, matrices, sample.rows)
        node = at(_call("ggml_mul_mat_id", context, weight.address, x.address, ids.address))
    else:
        x = new_tensor(context, F32, sample.columns, sample.rows)
        node = at(_call("ggml_mul_mat", context, weight.address, x.address))
    for buffer in (
        _call("ggml_backend_alloc_ctx_tensors_from_buft", weights, buffer_type),
        _call("ggml_backend_alloc_ctx_tensors", context, backend),
    ):
        stack.callback(_call, "ggml_backend_buffer_free", buffer)
    if not function("ggml_backend_supports_op", c_bool, c_void_p, c_void_p)(backend, node.address):
        raise LookupError
    random = np.random.default_rng(0)
    fill(weight, _encoded(random.standard_normal((8, sample.columns), np.float32), weight))
    fill(x, random.standard_normal((sample.rows, sample.columns), np.float32))
    if sample.experts:
        fill(ids, np.tile(np.arange(matrices, dtype=np.int32), sample.rows))
    graph = _call("ggml_new_graph", context)
    _call("ggml_build_forward_expand", graph, node.address)
    return node, functools.partial(_call, "ggml_backend_graph_compute", backend, graph)


def _encoded(values: matmul.Floats, weight: Tensor) -> np.ndarray:
    """A whole weight's bytes. A few rows are repeated, since some types encode slowly."""
    encode = function(
        "ggml_quantize_chunk", None, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p
    )
    data, ones = np.empty(len(values) * weight.nb[1], np.uint8), np.ones_like(values[0])
    encode(weight.type, values.ctypes.data, data.ctypes.data, 0, *values.shape, ones.ctypes.data)
    return np.resize(data, weight.nbytes)

"""Multiplies by weights faster than the engine, wherever that gives the very same bits.

A quantized model rounds its activations to 8 bits, so a change in a float's last bit soon changes
every later rounding. kernel_source/mirror.h therefore has the engine's orders of summing. The
engine does the first product of each kind itself, and keeps that kind unless one order matches it.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import kernel as abi
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import COMPUTE, Tensor, elements, op_name, type_name
from imatrix.engine.compute import kernel
from imatrix.engine.compute.matmul import Floats, Multiplier, scratch
from imatrix.errors import EngineError
from imatrix.ggml_types import F32

SOURCE = b"".join(
    (Path(__file__).with_name("kernel_source") / name).read_bytes()
    for name in ("vectors.h", "unpacking.h", "mirror.h", "mirror_bf16.h")
)
_ORDERS = "TILED", "REPACKED", "IN_LANES"
_BUFFERS = {b"CPU": False, b"CPU_Mapped": False, b"CPU_REPACK": True}  # Whether it repacks.
_LEAST_TOKENS = 16  # Fewer do not repay the unpacking.
# Python starts our threads one at a time, so the more there are, the more work each must have.
_WORK_FOR_THREADS = 20_000_000
_STEP = 32  # Features that the kernel takes at a time, at most.

Way = Callable[..., None]
Originals = Mapping[str, NDArray[np.uint8]]  # Weights as the file has them, for those repacked.
Kind = tuple[object, ...]  # All that the engine can choose its code by.

#: For this process's engine. None is for a kind that it keeps.
proven: dict[Kind, Way | None] = {}


@functools.cache
def library() -> abi.Kernel | None:
    """None without a compiler, or on a processor that is not x86 with AVX2."""
    try:
        return kernel.build("INT8", source=SOURCE, fused=False)
    except EngineError:
        return None


@functools.cache
def ways(kind: int) -> list[Way]:
    found, names = library(), (f"{type_name(kind)}_{order}" for order in _ORDERS)
    return [abi.Way((name, found)) for name in names if found and hasattr(found, name)]


class Mirror:
    """Its `ask` and `visit` serve a hook."""

    def __init__(self, originals: Originals, multiplier: Multiplier) -> None:
        self._originals, self._multiplier = originals, multiplier
        self._turn: tuple[Kind, int, Way | None] = (), 0, None

    def ask(self, node: Tensor) -> tuple[bool, bool]:
        """Whether the engine computes the node, and whether we visit it."""
        if op_name(node.op) != "MUL_MAT" or not _is_plain(node):
            return True, False
        weight = node.source(0)
        work = weight.ne[0] * node.ne[0] * node.ne[1]
        if work < _WORK_FOR_THREADS * (self._multiplier.threads**2 - 1):
            return True, False
        buffer = llama.ggml_backend_buffer_name(weight.buffer)
        original = self._originals.get(weight.label)
        if buffer not in _BUFFERS or (_BUFFERS[buffer] and original is None):
            return True, False
        kind = weight.type, weight.shape, node.shape, tuple(node.op_params), _BUFFERS[buffer]
        way = proven.get(kind)
        if not way and kind in proven:
            return True, False
        data = original.ctypes.data if _BUFFERS[buffer] and original is not None else weight.data
        self._turn = kind, data, way
        return not way, True

    def visit(self, node: Tensor) -> None:
        (kind, data, way), y = self._turn, elements(node)
        if way:
            self._multiply(way, data, node, y)
        elif np.isfinite(y).all() and y.any():  # Any order would give zeros.
            ours = np.empty_like(y)
            found = ways(node.source(0).type)
            same = (
                way for way in found if np.array_equal(self._multiply(way, data, node, ours), y)
            )
            proven[kind] = next(same, None)

    def _multiply(self, way: Way, data: int, node: Tensor, y: Floats) -> Floats:
        x, sizes, by = node.source(1), library(), self._multiplier
        assert sizes
        features, length, tokens = node.ne[0], x.ne[0], x.ne[1]
        inputs = scratch(sizes.input_bytes(tokens, length), "narrowed").ctypes.data
        job = abi.Product(data, x.data, inputs, y.ctypes.data, features, length, tokens)
        some = -(-tokens // by.threads)
        height = -(-features // (1 if by.threads == 1 else 2 * by.threads) // _STEP) * _STEP

        def round_(first: int) -> None:
            way(job, first, min(first + some, tokens), None)

        def multiply(first: int) -> None:
            panels = scratch(sizes.panel_bytes(length)).ctypes.data
            way(job, first, min(first + height, features), panels)

        list(by.map(round_, range(0, tokens, some)))
        list(by.map(multiply, range(0, features, height)))
        return y


def _is_plain(node: Tensor) -> bool:
    """One whole matrix of a type that we have, by rows of floats that lie end to end."""
    weight, x = node.source(0), node.source(1)
    return bool(
        ways(weight.type)
        and node.flags & COMPUTE
        and not (weight.op or weight.view_src or node.view_src or any(node.src[2:]))
        and weight.ne[2:] == x.ne[2:] == [1, 1]
        and x.ne[1] >= _LEAST_TOKENS
        and (x.type, node.type, x.nb[0], x.nb[1]) == (F32, F32, 4, 4 * x.ne[0])
        and x.on_host
        and node.on_host
    )

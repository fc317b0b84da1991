"""Computes plain attention in the engine's place: the largest cost after the weights' products."""

import itertools

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.blocks import blocks_of
from imatrix.engine.abi.kernel import Attention
from imatrix.engine.abi.tensor import INPUT, Tensor, elements
from imatrix.engine.compute import matmul
from imatrix.ggml_types import F16, F32

KIND = "attention"
# For each backend, the kernels that take their turns. Float32 does what 16 bits would spoil.
_ARITHMETICS: dict[str, list[tuple[str, ...]]] = {"kernel": [()], "int16": [("INT16",), ()]}

Spans = NDArray[np.int64]  # For each query, the first key that it sees and the one after its last.


def spans(node: Tensor) -> Spans | None:
    """None unless a FLASH_ATTN_EXT node is the plain kind, in which a query sees a run of keys.

    A mask that is an input depends on the positions alone, and so is the same for every chunk.
    """
    if not node.src[3] or any(node.src[4:]):  # Sinks, or a choice of rows.
        return None
    q, k, v, mask = sources = [node.source(index) for index in range(4)]
    plain = (
        not any(node.op_params[1:3] + node.op_params[4:])  # ALiBi, a cap on scores, sparsity.
        and [(t.type, t.nb[0]) for t in sources] == [(F32, 4), (F16, 2), (F16, 2), (F16, 2)]
        and (k.ne[3], v.ne[2:], mask.ne[2:]) == (q.ne[3], k.ne[2:], [1, q.ne[3]])
        and all(tensor.on_host for tensor in (node, *sources))
        and node.op_params[0] > 0  # The scale, since the top score is found before scaling.
        and mask.flags & INPUT
        and not node.view_src
    )
    if not plain:
        return None
    values, *others = elements(mask)[:, 0, : q.ne[1]].view(np.uint16)
    if any((other != values).any() for other in others):  # Of a batch's other chunks.
        return None
    found = []
    for start in range(0, len(values), 256):  # A long chunk's whole mask runs to gigabytes.
        runs = _runs(values[start : start + 256])
        if runs is None:
            return None
        found.append(runs)
    return np.concatenate(found)


def _runs(mask: NDArray[np.uint16]) -> Spans | None:
    """Reads the mask only once, since every worker does this for every layer before it starts."""
    rows, keys = mask.shape
    values = mask.ravel()
    begins = np.empty(len(values) + 1, bool)  # Where a run of equal values does.
    np.not_equal(values[1:], values[:-1], out=begins[1:-1])
    begins[::keys] = True
    bounds = np.flatnonzero(begins)
    kinds = values[bounds[:-1]]
    seen = np.flatnonzero(kinds != 0xFC00)  # That is -inf.
    if kinds[seen].any() or not np.array_equal(bounds[seen] // keys, np.arange(rows)):
        return None
    runs: Spans = np.stack([bounds[seen], bounds[seen + 1]], axis=1).astype(np.int64)
    runs -= keys * np.arange(rows)[:, None]
    return runs


def backends() -> list[str]:
    """How this machine can attend, the engine aside. The best is last."""
    return [backend for backend in matmul.backends(F16) if backend in _ARITHMETICS]


def attend(node: Tensor, seen: Spans, multiplier: matmul.Multiplier, backend: str) -> None:
    q, k, v = (node.source(index) for index in range(3))
    libraries = [matmul.require_kernel(*defines) for defines in _ARITHMETICS[backend]]
    scale = float(np.int32(node.op_params[0]).view(np.float32))
    keys = int(seen.max())
    group = q.ne[2] // k.ne[2]
    # The heads that share their keys go together, unless that would leave threads idle.
    step = group if k.ne[2] >= multiplier.threads else 1

    def job(place: tuple[int, int]) -> None:
        chunk, head = place
        pending = np.ones((step, q.ne[1]), np.uint8)
        heads = Attention(
            q=q.data + chunk * q.nb[3] + head * q.nb[2],
            k=k.data + chunk * k.nb[3] + head // group * k.nb[2],
            v=v.data + chunk * v.nb[3] + head // group * v.nb[2],
            y=node.data + chunk * node.nb[3] + head * node.nb[1],
            spans=seen.ctypes.data, pending=pending.ctypes.data, widen=blocks_of(F16).to_float,
            heads=step, queries=q.ne[1], keys=keys, length=q.ne[0], width=v.ne[0],
            q_head=q.nb[2], q_stride=q.nb[1], k_stride=k.nb[1], v_stride=v.nb[1],
            y_head=node.nb[1], y_stride=node.nb[2], scale=scale,
        )  # fmt: skip
        for library in libraries:
            if pending.any():
                room = matmul.scratch(library.attention_bytes(keys, q.ne[0], v.ne[0]))
                library.attend(heads, room.ctypes.data)

    list(multiplier.map(job, itertools.product(range(q.ne[3]), range(0, q.ne[2], step))))

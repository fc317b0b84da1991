"""Computes plain attention in the engine's place: the largest cost after the weights' products."""

import itertools

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.blocks import blocks_of
from imatrix.engine.abi.tensor import INPUT, Tensor, elements
from imatrix.engine.compute import matmul
from imatrix.ggml_types import F16, F32

KIND = "attention"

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
        some = values[start : start + 256]
        seen = some == 0
        runs = (seen[:, 1:] > seen[:, :-1]).sum(axis=1) + seen[:, 0]
        if (runs != 1).any() or not (seen | (some == 0xFC00)).all():  # That is -inf.
            return None
        first = seen.argmax(axis=1)
        found.append(np.stack([first, first + seen.sum(axis=1)], axis=1))
    return np.concatenate(found).astype(np.int64)


def attend(node: Tensor, seen: Spans, multiplier: matmul.Multiplier) -> None:
    q, k, v = (node.source(index) for index in range(3))
    library = matmul.require_kernel()
    scale = float(np.int32(node.op_params[0]).view(np.float32))
    keys = int(seen.max())
    group = q.ne[2] // k.ne[2]
    # The heads that share their keys go together, unless that would leave threads idle.
    step = group if k.ne[2] >= multiplier.threads else 1

    def job(place: tuple[int, int]) -> None:
        chunk, head = place
        q_data, k_data, v_data, data = (t.data + chunk * t.nb[3] for t in (q, k, v, node))
        room = matmul.scratch(library.attention_bytes(keys, q.ne[0], v.ne[0]))
        library.attend(
            q_data + head * q.nb[2], q.nb[1], q.nb[2], q.ne[1], step, q.ne[0],
            k_data + head // group * k.nb[2], k.nb[1], keys,
            v_data + head // group * v.nb[2], v.nb[1], v.ne[0],
            blocks_of(F16).to_float, seen.ctypes.data, scale,
            data + head * node.nb[1], node.nb[2], node.nb[1],
            room.ctypes.data,
        )  # fmt: skip

    list(multiplier.map(job, itertools.product(range(q.ne[3]), range(0, q.ne[2], step))))

"""Lets a chunk with images or sound follow a plan that was made for text.

llama.cpp's graph has a branch that looks all tokens up, and one that mixes tokens with a
projector's rows. It has the same nodes either way, and marks one branch to be computed. A plan
knows only the first: that is the one that it carries between windows, or reads from a quantized
table. So that one is computed for every chunk, and its rows replace the second's tokens.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import COMPUTE, Tensor, elements, fill, memory

_ADOPTED = 1 << 29  # Our own flag: llama.cpp did not mark this node, and we did.
_GET_ROWS = llama.GGML_OP_GET_ROWS
_DUP = llama.GGML_OP_DUP
_SET_ROWS = llama.GGML_OP_SET_ROWS


class Splice:
    """Stands between the engine and the `ask` and `visit` of a pass."""

    def __init__(
        self, ask: Callable[[Tensor], tuple[bool, bool]], visit: Callable[[Tensor], None]
    ) -> None:
        self._ask = ask
        self._visit = visit
        self._branch: set[int] = set()  # The nodes of the first, until the second has ended.
        self._looked_up: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._then: Callable[[Tensor], None] | None = None
        self._wanted = False

    def ask(self, node: Tensor) -> tuple[bool, bool]:
        compute, self._wanted = self._ask(node)
        self._then = None
        if not (self._branch or node.op == _GET_ROWS):
            return compute, self._wanted
        if self._begins(node) or not self._branch.isdisjoint(node.src[:2]):
            self._branch.add(node.address)
            node.flags |= COMPUTE | _ADOPTED
            self._then = self._keep
        elif node.op == _DUP and "inp_mixed_embd" in node.source(0).label:
            compute = True
        elif node.op == _SET_ROWS and "inp_mixed_slots" in node.source(1).label:
            self._branch.clear()
            self._then = self._splice if node.flags & COMPUTE else None
        return compute, self._wanted or self._then is not None

    def visit(self, node: Tensor) -> None:
        if self._wanted:
            self._visit(node)
        if self._then:
            self._then(node)

    def _begins(self, node: Tensor) -> bool:
        if node.op != _GET_ROWS or node.flags & (COMPUTE | _ADOPTED) == COMPUTE:
            return False
        ids = node.source(1)
        if "inp_tokens" not in ids.label:
            return False
        # They are never set for a step that lies wholly inside an image.
        fill(ids, elements(ids).clip(0, node.source(0).ne[1] - 1))
        return True

    def _keep(self, node: Tensor) -> None:
        self._looked_up = memory(node).copy()

    def _splice(self, node: Tensor) -> None:
        slots = memory(node.source(1)).view(np.int64)
        mixed = memory(node).reshape(node.ne[1], -1).copy()
        mixed[slots] = self._looked_up.reshape(mixed.shape)[slots]
        fill(node, mixed)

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
from imatrix.engine.abi.tensor import COMPUTE, Tensor, at, elements, fill, memory
from imatrix.errors import EngineError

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
        self._mixing = False  # From the first branch's start to the second's end.
        self._looked_up: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._then: Callable[[Tensor], None] | None = None
        self._wanted = False

    def ask(self, node: Tensor) -> tuple[bool, bool]:
        compute, self._wanted = self._ask(node)
        self._then = None
        if not (self._mixing or node.op == _GET_ROWS):
            return compute, self._wanted
        is_chosen = node.flags & (COMPUTE | _ADOPTED) == COMPUTE
        if not self._mixing:
            self._mixing = not is_chosen and _reads(node, 1, "inp_tokens")
            if not self._mixing:
                return compute, self._wanted
            # They are never set for a step that lies wholly inside an image.
            ids = node.source(1)
            fill(ids, elements(ids).clip(0, node.source(0).ne[1] - 1))
        if node.op == _GET_ROWS and _reads(node, 1, "inp_mixed_tokens"):
            self._mixing = is_chosen  # Such a step takes neither branch.
        elif not is_chosen:
            self._adopt(node)
        elif node.op == _DUP and _reads(node, 0, "inp_mixed_embd"):
            compute = True
        elif node.op == _SET_ROWS and _reads(node, 1, "inp_mixed_slots"):
            self._mixing = False
            self._then = self._splice
        return compute, self._wanted or self._then is not None

    def visit(self, node: Tensor) -> None:
        if self._wanted:
            self._visit(node)
        if self._then:
            self._then(node)

    def _adopt(self, node: Tensor) -> None:
        node.flags |= COMPUTE | _ADOPTED
        self._then = self._keep
        for source in map(at, filter(None, node.src)):
            # The engine sends nothing to another backend for a node that it did not mark.
            if not source.op and "#" in source.label:
                if node.op == _GET_ROWS or source.nbytes != self._looked_up.nbytes:
                    raise EngineError(
                        "images and sound need the token embeddings on the CPU; leave them out "
                        "of --override-tensor, or add --device none"
                    )
                fill(source, self._looked_up)

    def _keep(self, node: Tensor) -> None:
        self._looked_up = memory(node).copy()

    def _splice(self, node: Tensor) -> None:
        slots = memory(node.source(1)).view(np.int64)
        mixed = memory(node).reshape(node.ne[1], -1).copy()
        mixed[slots] = self._looked_up.reshape(mixed.shape)[slots]
        fill(node, mixed)


def _reads(node: Tensor, index: int, name: str) -> bool:
    """An input's copy on another backend has its name in the middle of its own."""
    return name in node.source(index).label

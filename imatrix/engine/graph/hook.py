"""The callback that llama.cpp calls for each node of a graph."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import paging
from imatrix.engine.abi.kernel import Walk, address_of
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import COMPUTE, Tensor, at, fill, memory, rows
from imatrix.engine.compute import attention, kernel
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.graph import routing
from imatrix.engine.graph.plan import Steps
from imatrix.engine.graph.record import WeightUse
from imatrix.engine.graph.splice import Splice
from imatrix.errors import EngineError
from imatrix.ggml_types import I32

_SKIPPED = 1 << 30  # Our own flag: COMPUTE was there, and is due back when the graph is reused.
_WALK = kernel.read_source("walk")
_CHANGED = "the model's graph changed from one chunk to the next"

# The rows are the engine's memory, and must not be kept beyond the call.
Sink = Callable[[WeightUse, NDArray[np.float32], routing.Routing], None]
Ask = Callable[[Tensor], tuple[bool, bool]]  # Whether the engine computes it, and we visit it.


@dataclasses.dataclass
class ForwardPass:
    """One batch's way through a plan. `carried` holds results by the index of their node."""

    steps: Steps
    sink: Sink
    multiplier: Multiplier
    carried: dict[int, NDArray[np.uint8]]
    # Sums a node's rows on the device that holds them. Without it, they are copied to `sink`.
    on_device: Callable[[WeightUse, Tensor], None] | None = None
    index: int = -1
    #: The caches and states that it has written to.
    caches: list[Tensor] = dataclasses.field(default_factory=list)

    def ask(self, index: int, node: Tensor) -> tuple[bool, bool]:
        self.index = index
        if index >= len(self.steps) or self.steps[index].op != node.op:
            raise EngineError(_CHANGED)
        step = self.steps[index]
        if step.lasting:
            self.caches.append(Tensor.from_buffer_copy(node.storage()))
        if step.before:
            step.before(node)
        return step.compute, step.visit

    def visit(self, node: Tensor) -> None:
        step = self.steps[self.index]
        if step.restore:
            fill(node.storage(), self.carried[self.index])
        if step.collect and self.on_device and not node.source(1).on_host:
            self.on_device(step.collect, node)
        elif step.collect or step.backend:
            x = rows(node.source(1))
            routes = routing.route(node)
            if step.collect:
                self.sink(step.collect, x, routes)
            if step.backend:
                self.multiplier.multiply(step.backend, node, x, routes)
        if step.spans is not None:
            attention.attend(node, step.spans, self.multiplier, step.attention)
        if step.weighting:
            self.multiplier.scale_rows(node)
        for extra in step.extras:
            extra(node)
        if step.release:
            paging.release(step.release)
        if step.save:
            self.carried[self.index] = memory(node.storage()).copy()


def _skip(node: Tensor) -> tuple[bool, bool]:
    return False, False


class Hook:
    """Give `fields` to a context, and compute inside one of the methods."""

    def __init__(self) -> None:
        self._callback = llama.ggml_backend_sched_eval_callback(self._call)
        self._walk = Walk(flags_at=Tensor.flags.offset, compute=COMPUTE, skipped=_SKIPPED)
        self._walk.call = address_of(self._callback)
        self._library = kernel.load(source=_WALK)
        self.fields = {"cb_eval": self._callback, "cb_eval_user_data": address_of(self._walk)}
        if self._library:
            in_front = address_of(self._library.pass_node)
            self.fields["cb_eval"] = llama.ggml_backend_sched_eval_callback(in_front)
        self._ask: Ask = _skip
        self._visit: Callable[[Tensor], None] = lambda node: None
        self._failure: BaseException | None = None

    def _call(self, address: int, asking: bool, _: object) -> bool:
        # An exception that escaped would drop the rest of the graph, and nobody would know.
        node = at(address)
        compute = False
        visit = False
        if asking and not self._library:
            self._walk.index += 1
        if asking and node.flags & _SKIPPED:
            node.flags ^= _SKIPPED | COMPUTE
        try:
            if self._failure is None and asking:
                compute, visit = self._ask(node)
            elif self._failure is None:
                self._visit(node)
        except BaseException as error:
            # Without its frames, which hold views of the engine's memory.
            self._failure = error.with_traceback(None)
            self._walk.count = 0
        if self._failure and node.type == I32 and not node.view_src:
            # The rest of the graph is skipped, but the scheduler still reads the experts' ids to
            # send their weights to a GPU, and aborts on one that is out of range.
            visit = True
            if not asking:
                fill(node, np.zeros(node.nbytes, np.uint8))
        if asking and not compute and node.flags & COMPUTE:
            node.flags ^= _SKIPPED | COMPUTE
        return visit or not asking

    @contextlib.contextmanager
    def calling(self, ask: Ask, visit: Callable[[Tensor], None]) -> Iterator[None]:
        self._ask = ask
        self._visit = visit
        self._walk.index = -1
        try:
            yield
        finally:
            self._walk.count = 0
            self._ask = _skip
            self._visit = lambda node: None  # Lets go of the chunk's sums.
            failure = self._failure
            self._failure = None
            if failure:
                raise failure

    @contextlib.contextmanager
    def recording(self, record: Callable[[Tensor], None], compute: bool) -> Iterator[None]:
        def ask(node: Tensor) -> tuple[bool, bool]:
            record(node)
            return compute, False

        with self.calling(ask, lambda node: None):
            yield

    @contextlib.contextmanager
    def following(self, forward: ForwardPass) -> Iterator[None]:
        walk = self._walk
        wanted = np.zeros(len(forward.steps), np.uint8)
        wanted[list(forward.steps.own)] = 1
        splice = Splice(lambda node: forward.ask(walk.index, node), forward.visit)
        with self.calling(splice.ask, splice.visit):
            walk.wanted = wanted.ctypes.data
            walk.count = len(wanted)
            yield
        if walk.index != len(wanted) - 1:
            raise EngineError(_CHANGED)

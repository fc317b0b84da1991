"""In a worker: a task's chunks, through one window of the graph, to their sums."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from imatrix.engine.abi.operations import Unfit
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.graph.hook import ForwardPass, Hook
from imatrix.engine.graph.plan import NodePlan, Steps
from imatrix.engine.model.stages import Stages
from imatrix.errors import EngineError
from imatrix.matrix import Imatrix
from imatrix.media import is_scorable
from imatrix.pipeline.accumulators import Squares
from imatrix.pipeline.device_sums import DeviceSums
from imatrix.pipeline.memory import DEVICE_TASK_CHUNKS
from imatrix.pipeline.messages import Setup, Task
from imatrix.pipeline.sender import Sender
from imatrix.pipeline.stats import Chunk, ChunkStats

_BATCH_TOLERANCE = 2e-3  # Another batch size means other kernels, and so other rounding.
_ROUTED_TOLERANCE = 3e-2  # That sends a few tokens to other experts, and changes all that follows.

Result = tuple[ChunkStats, dict[int, bytes]]  # The sums, and what each good chunk carries on.


class _NotFinite(Exception):
    """With the chunks that may be the cause, and the first weight that showed it."""


class Sums:
    def __init__(
        self,
        setup: Setup,
        plans: dict[int, NodePlan],
        tables: Mapping[str, tuple[int, int]],
        hook: Hook,
        multiplier: Multiplier,
    ) -> None:
        """`plans` are by the number of chunks in a batch: 1, and perhaps one more."""
        self._setup = setup
        self._plans = plans
        self._tables = tables
        self._hook = hook
        self._multiplier = multiplier
        self._steps = functools.lru_cache(2)(self._plan_steps)
        on_device = setup.offloading and setup.sums != "host"
        self._device = DeviceSums() if on_device else None
        self._sender: Sender | None = None
        self.notes: list[str] = []

    def divert(self, sender: Sender) -> None:
        """From now on the rows go to the caller, and nothing is summed."""
        self._sender = sender
        if (width := max(self._plans)) > 1 and not sender.tells_chunks_apart(width):
            del self._plans[width]
            self.notes.append(f"A batch holds one chunk and not {width}, to tell its rows' chunk.")

    @property
    def task_chunks(self) -> int | None:
        width = max(self._plans)
        least = DEVICE_TASK_CHUNKS if self._device else 1
        return -(-least // width) * width if max(least, width) > 1 else None

    def free_totals(self) -> None:
        if self._device:
            self._device.discard()

    def prove_batches(self, stages: Stages, vocabulary: int) -> None:
        """Goes back to a chunk a batch, unless several in one give the sums that they give apart.

        In a recurrent model they may not, and nothing in the header tells.
        """
        if (width := max(self._plans)) == 1:
            return
        pair = np.random.default_rng(0).integers(vocabulary, size=(2, self._setup.size), dtype="i4")
        chunks = [Chunk(n, n, pair[n % 2], "") for n in range(width)]
        window = range(len(self._plans[1].nodes))
        same = False
        if self._plans[width].owners == self._plans[1].owners:
            try:
                tasks = (Task(some, window) for some in (chunks, chunks[:1], chunks[1:2]))
                together, *apart = (self._quickly(task, stages)[0].matrix for task in tasks)
                times = [(width + 1) // 2, width // 2]
                same = _is_sum(together, apart, times, _tolerances(self._plans[1]))
            except _NotFinite:
                self.free_totals()
        if not same:
            del self._plans[width]
            self.notes.append(
                f"A batch holds one chunk and not {width}, since several together change this "
                "model's sums."
            )

    def run(self, task: Task, stages: Stages) -> Result:
        """A chunk that is not finite spoils the sums, so the task starts again without it."""
        left_out: dict[int, str] = {}
        careful = False  # One chunk at a time and on the host, which finds the one to blame.
        while True:
            rest = Task(
                [c for c in task.chunks if c.number not in left_out], task.window, task.carried
            )
            try:
                found = self._sum(rest, stages, 1, None) if careful else self._quickly(rest, stages)
            except _NotFinite as failure:
                self.free_totals()
                suspects, weight = failure.args
                if len(suspects) == 1:
                    left_out[suspects[0].number] = weight
                careful = True
            else:
                found[0].left_out = left_out
                return found

    def _quickly(self, task: Task, stages: Stages) -> Result:
        try:
            return self._sum(task, stages, max(self._plans), self._device)
        except Unfit as reason:
            if self._setup.sums == "device":
                raise EngineError(f"--sums device cannot work: {reason}; leave it out.") from None
            self.notes.append(f"Summing on the host, which is slower, since {reason}.")
        self.free_totals()
        self._device = None
        return self._quickly(task, stages)

    def _sum(self, task: Task, stages: Stages, width: int, device: DeviceSums | None) -> Result:
        plan = self._plans[1]
        carried = {}
        sums = Squares([] if self._sender else plan.uses(task.window), self._setup.shapes)
        sizes = plan.carried_sizes(task.window.start)
        handed_on = plan.carried(task.window.stop)
        for batch in _batches(task.chunks, width):
            turn = batch[0].position // len(batch)
            arriving = unpacked(task.carried.get(batch[0].position, b""), sizes)
            forward = ForwardPass(
                self._steps(task.window, len(batch)), sums.add, self._multiplier, arriving
            )
            if self._sender:
                forward.sink = self._sender.sink(batch, task.window)
            if device:
                forward.on_device = functools.partial(device.add, turn % 2)
            with self._hook.following(forward):
                tokens = np.stack([chunk.tokens for chunk in batch])
                stages.run(tokens, stop=task.window.stop, media=[chunk.media for chunk in batch])
            if culprit := sums.end_batch(turn):
                # With a device, an earlier chunk or weight may have been the first.
                raise _NotFinite(() if device else batch, culprit)
            leaving = b"".join(arriving[index].data for index in handed_on)
            for index, chunk in enumerate(batch):
                carried[chunk.position] = leaving
                if plan.scored and plan.scored[-1] in task.window:
                    _score(stages, index, chunk, sums.stats())
        if device and (culprit := device.drain(sums)):
            raise _NotFinite((), culprit)
        return sums.stats(), carried

    def _plan_steps(self, window: range, width: int) -> Steps:
        plan = self._plans[width]
        # A streamed model has one chunk in a batch, so a wide batch's window is its whole graph.
        window = window if width == 1 else range(len(plan.nodes))
        return plan.steps(window, self._setup.backends, self._tables)


def _batches(chunks: Sequence[Chunk], width: int) -> Iterator[Sequence[Chunk]]:
    """Whole batches, and then the rest one by one."""
    whole = len(chunks) // width * width
    yield from (chunks[first : first + width] for first in range(0, whole, width))
    yield from ([chunk] for chunk in chunks[whole:])


def unpacked(data: bytes, sizes: Mapping[int, int]) -> dict[int, np.typing.NDArray[np.uint8]]:
    """What a chunk carries, by the node that wrote it."""
    found = {}
    offset = 0
    for index, size in sizes.items():
        found[index] = np.frombuffer(data, np.uint8, size, offset)
        offset += size
    return found


def _score(stages: Stages, place: int, chunk: Chunk, stats: ChunkStats) -> None:
    """The second half only, as in llama.cpp: there each token has some context."""
    tokens = chunk.tokens
    scorable = is_scorable(tokens)
    for index in range(len(tokens) // 2, len(tokens) - 1):
        if not scorable[index]:
            continue
        logits = stages.logits(place * len(tokens) + index)[0]
        shifted = logits - logits.max()
        stats.loss += float(np.log(np.exp(shifted).sum(dtype=float)) - shifted[tokens[index + 1]])
        stats.scored += 1


def _tolerances(plan: NodePlan) -> dict[str, float]:
    """Wider for the weights that come after the first experts."""
    first = min((index for index, use in plan.summed.items() if use.experts), default=math.inf)
    return {
        name: _ROUTED_TOLERANCE if index >= first else _BATCH_TOLERANCE
        for name, index in plan.last_use.items()
    }


def _is_sum(
    whole: Imatrix, parts: Sequence[Imatrix], times: Sequence[int], within: Mapping[str, float]
) -> bool:
    """Over all of a weight's experts, since rounding sends a few tokens to other ones."""
    for name, entry in whole.items():
        pairs = [(part[name], count) for part, count in zip(parts, times, strict=True)]
        expected = sum(each.squares.sum(axis=0) * count for each, count in pairs)
        gap = np.abs(entry.squares.sum(axis=0) - expected).sum()
        rows = sum(each.counts.sum() * count for each, count in pairs)
        if entry.counts.sum() != rows or gap > within[name] * np.sum(expected):
            return False
    return True

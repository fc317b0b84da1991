"""The two orders in which chunks go through a model, and the stages that they serve.

`ChunkDriver` runs all layers for each chunk, so a chunk is finished as soon as it has run.
`LayerDriver` runs all chunks for each window of layers, and what they carry waits on disk for the
next. It serves a model that does not fit in memory. `ReplayDriver` goes in that order too, and
leaves each window to a stage that runs several versions of the model.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from imatrix.errors import ModelError
from imatrix.interrupts import uninterrupted
from imatrix.pipeline.checkpoint import Checkpoint, Pass
from imatrix.pipeline.memory import PASS_CHUNKS
from imatrix.pipeline.messages import Outcome, Purpose, Task
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.scratch import Scratch
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk, ChunkStats
from imatrix.pipeline.streams import NotFinite, Visit
from imatrix.progress import Progress
from imatrix.store.outputs import free_bytes, on_disk

log = logging.getLogger(__name__)

BAD_IN_A_ROW = 5
_SMALL_SUMS = 100 << 20  # These go back after each chunk, so that no clock can change their bits.
_TRANSFER_RATE = 500e6  # Bytes of sums a second, from a worker into the total.


class Stage:
    """What a run does with its chunks. By default their sums only add up in the state's total."""

    def __init__(self, bar: Progress) -> None:
        self.bar = bar

    def advance(self, tokens: int) -> None:
        """Hears of progress. A chunk counts in parts as it goes through the windows."""
        self.bar.advance(tokens)

    def next_stop(self, position: int) -> int | None:
        """The next position at which all chunks before it must be finished, and none after."""
        return None

    def take_window(self, visit: Visit) -> ChunkStats:
        """For a stage that replays: runs the original first. Gives what goes into the total."""
        raise NotImplementedError

    def take_records(self, records: Iterable[bytes]) -> None:
        """Gets what the session's reader has made of the next chunks."""

    def forget_pass(self, left_out: Mapping[int, str]) -> None:
        """The windows taken so far are void, since the pass starts again without these chunks."""

    def state_changed(self) -> None:
        """The state is consistent and has grown, so this is the time to save it."""

    def has_enough(self) -> bool:
        return False


def drive(
    session: Session,
    checkpoint: Checkpoint,
    stage: Stage,
    chunks: Iterable[Chunk],
    lock: "threading.Lock | None" = None,
) -> None:
    """Goes on from the checkpoint's state, until the chunks end or the stage has enough.

    The state is changed in place, while `lock` is held and never halfway.
    """
    replays = session.setup.purpose is Purpose.REPLAY
    kind: type[Driver] = ChunkDriver
    if session.setup.streaming:
        kind = ReplayDriver if replays else LayerDriver
    with kind(session, checkpoint, stage) as driver:
        steps = driver.steps(iter(chunks))
        while not stage.has_enough() and (step := next(steps, None)):
            session.model.require_unchanged()
            uninterrupted(functools.partial(checkpoint.state.take, step), lock)
            if isinstance(step, ChunkStats) and not replays:
                driver.report(step.left_out, checkpoint.state.total.left_out)
            stage.state_changed()
            checkpoint.tidy()


class Driver(contextlib.ExitStack, ABC):
    def __init__(self, session: Session, checkpoint: Checkpoint, stage: Stage) -> None:
        super().__init__()
        self._session = session
        self._checkpoint = checkpoint
        self._stage = stage
        self._worthwhile = 0.0  # Chunks that take ten times as long as sending their sums back.
        self._tokens = 0.0

    @abstractmethod
    def steps(self, chunks: Iterator[Chunk]) -> Iterator[Pass | ChunkStats]:
        """Finished chunks in their order, and between them each pass as it gets further."""

    def report(self, found: Mapping[int, str], known: Mapping[int, str]) -> None:
        """Names the chunks just left out, and stops if that persists."""
        stride = self._session.options.chunk_numbers().step
        for number, weight in sorted(found.items()):
            log.warning("Chunk %d is left out: the input of %s is not finite.", number, weight)
            if all(number - back * stride in known for back in range(BAD_IN_A_ROW)):
                raise non_finite(self._session.model, known, f"{BAD_IN_A_ROW} chunks in a row")

    def _run(self, window: range, tasks: Iterable[Task]) -> Iterator[Outcome]:
        session = self._session
        for outcome in session.run(tasks):
            nbytes = 2 * sum(entry.squares.nbytes for entry in outcome.stats.matrix.values())
            if nbytes > _SMALL_SUMS:
                self._worthwhile = 10 * nbytes / _TRANSFER_RATE / outcome.seconds
            else:
                self._worthwhile = 0
            if session.setup.reader and window.stop == session.graph.nodes:
                session.model.require_unchanged()
                self._stage.take_records(outcome.carried.values())
            self._advance(len(outcome.carried) + len(outcome.stats.left_out), len(window))
            yield outcome

    def _advance(self, chunks: int, nodes: int) -> None:
        before = round(self._tokens)
        self._tokens += chunks * self._session.model.size * nodes / self._session.graph.nodes
        self._stage.advance(round(self._tokens) - before)

    def _batches(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """A chunk a task, unless a device wants more, or sending sums takes a tenth of the time."""
        source = iter(chunks)
        workers = len(self._session.group.workers)
        given = 0
        for first in source:
            # Tasks grow with the work done, so that no worker is left with a long one at the end.
            size = 1 + min(int(self._worthwhile * workers), given // (4 * workers))
            if fixed := self._session.graph.task_chunks:
                size = fixed - first.position % fixed  # So that a resumed run has the same batches.
            size = self._until_stop(first, size)
            given += size
            yield [first, *itertools.islice(source, size - 1)]

    def _until_stop(self, first: Chunk, most: int) -> int:
        stop = self._stage.next_stop(first.position)
        return min(most, stop - first.position) if stop else most


class ChunkDriver(Driver):
    def steps(self, chunks: Iterator[Chunk]) -> Iterator[ChunkStats]:
        whole = range(self._session.graph.nodes)
        for outcome in self._run(whole, (Task(batch, whole) for batch in self._batches(chunks))):
            yield outcome.stats


class LayerDriver(Driver):
    def steps(self, chunks: Iterator[Chunk]) -> Iterator[Pass | ChunkStats]:
        most = 0
        pending = self._checkpoint.state.pending
        for first in chunks:
            most = most or self._pass_size()
            size = (pending.chunks or most) if pending else self._until_stop(first, most)
            batch = [first, *itertools.islice(chunks, size - 1)]
            begun = Pass(len(batch), batch[-1].digest, self._session.graph.digest)
            if pending and (pending.digest, pending.graph) == (begun.digest, begun.graph):
                begun = pending
            pending = None
            yield from self._pass(batch, begun)

    def _pass_size(self) -> int:
        carried = [size for _, size in self._session.windows()]
        # Three files at most: one being read, one being written, and the checkpoint's.
        fitting = free_bytes(self._checkpoint.folder) // 2 // (3 * max(carried) + 1)
        most = max(1, min(PASS_CHUNKS, fitting))
        log.info(
            "The model does not fit in memory, so it runs in %d parts, and is read once for "
            "every %d chunks.",
            len(carried),
            most,
        )
        return most

    def _pass(self, chunks: Sequence[Chunk], done: Pass) -> Iterator[Pass | ChunkStats]:
        session = self._session
        checkpoint = self._checkpoint
        self._advance(len(chunks), done.cut)
        windows = session.windows(done.cut)
        while windows:
            window, _ = windows.pop(0)
            good = [chunk for chunk in chunks if chunk.number not in done.stats.left_out]
            source = checkpoint.folder / done.carry if done.carry else None
            target = self._target(window)
            stats = self._through(window, good, source, target)
            if self._spoils(window, stats.left_out, done):
                left_out = done.stats.left_out | stats.left_out
                self._stage.forget_pass(left_out)
                self._advance(-len(good), window.stop)
                done = done.restarted(left_out)
                windows = session.windows()
                continue
            stats.add(done.stats)  # Not the other way: an interruption may still save `done`.
            done = dataclasses.replace(done, cut=window.stop, carry=target.name, stats=stats)
            if windows:
                yield done
        yield dataclasses.replace(done.stats, taken=len(chunks), digest=done.digest)

    def _target(self, window: range) -> Path:
        return self._checkpoint.new_file("carry")

    def _spoils(self, window: range, found: Mapping[int, str], done: Pass) -> bool:
        """Whether chunks that are not finite have shaped earlier sums, so the pass starts again."""
        return bool(found and window.start)

    def _through(
        self, window: range, chunks: Sequence[Chunk], source: Path | None, target: Path
    ) -> ChunkStats:
        """Takes the chunks from one file of what they carry to the other."""
        stats = ChunkStats()
        with contextlib.ExitStack() as stack:
            stack.enter_context(on_disk(self._checkpoint.folder))
            arriving = source and stack.enter_context(source.open("rb"))
            leaving = stack.enter_context(target.open("wb"))
            size = source.stat().st_size // max(len(chunks), 1) if source else 0

            def task(batch: list[Chunk]) -> Task:
                carried = {chunk.position: arriving.read(size) for chunk in batch if arriving}
                return Task(batch, window, carried)

            for outcome in self._run(window, map(task, self._batches(chunks))):
                if window.stop < self._session.graph.nodes:
                    leaving.writelines(outcome.carried.values())
                stats.add(outcome.stats)
                outcome.stats.drop_sums()
        return stats


class ReplayDriver(LayerDriver):
    """All chunks make one pass."""

    def __init__(self, session: Session, checkpoint: Checkpoint, stage: Stage) -> None:
        super().__init__(session, checkpoint, stage)
        self._scratch = self.enter_context(Scratch(checkpoint, session.spare_memory()))
        self._windows = {window.start: window for window, _ in session.windows()}
        self._ahead: Visit | None = None

    def _pass_size(self) -> int:
        return 1 << 31

    def _spoils(self, window: range, found: Mapping[int, str], done: Pass) -> bool:
        left_out = {**done.stats.left_out, **found}
        self.report(found, left_out)
        if len(left_out) == done.chunks:
            raise non_finite(self._session.model, left_out)
        return bool(found)

    def _through(
        self, window: range, chunks: Sequence[Chunk], source: Path | None, target: Path
    ) -> ChunkStats:
        visit = self._visit(window, chunks, source, target)
        try:
            stats = self._stage.take_window(visit)
        except NotFinite as failure:
            stats = ChunkStats(left_out=failure.left_out)
        self._advance(len(chunks), len(window))
        return stats

    def _target(self, window: range) -> Path:
        """The original may be through the window already."""
        ahead = self._ahead
        self._ahead = None
        if not ahead:
            return super()._target(window)
        self._checkpoint.in_use.remove(ahead.target.name)
        return ahead.target if ahead.window == window else super()._target(window)

    def _visit(
        self, window: range, chunks: Sequence[Chunk], source: Path | None, target: Path
    ) -> Visit:
        def following() -> Visit | None:
            # A device holds one window's weights, and would be sent them twice.
            if window.stop not in self._windows or self._session.setup.offloading:
                return None
            further = self._checkpoint.new_file("carry")
            self._checkpoint.in_use.add(further.name)
            self._ahead = self._visit(self._windows[window.stop], chunks, target, further)
            return self._ahead

        session = self._session
        return Visit(
            session, self._checkpoint, self._scratch, window, chunks, source, target, following
        )


def non_finite(
    model: ModelSpec, left_out: Mapping[int, str], which: str = "every chunk"
) -> ModelError:
    weight = list(left_out.values())[-1]
    return ModelError(
        f"{model.paths[0]} gave NaN or infinity on {which}, at the input of {weight}; "
        "the usual cure is the model in BF16, since F16 overflows sooner."
    )

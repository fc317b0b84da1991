"""Takes chunks through a model, window by window, and hands what is summed to a consumer.

A model that fits in memory is one window, and a chunk is finished as soon as it has run. Otherwise
a pass of many chunks goes through one window, and what they carry waits on disk for the next.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from imatrix.errors import ModelError
from imatrix.interrupts import uninterrupted
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.messages import Task
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import ModelRunner
from imatrix.pipeline.state import Pass
from imatrix.pipeline.stats import Chunk, ChunkStats
from imatrix.store.outputs import free_bytes, on_disk

log = logging.getLogger(__name__)

PASS_CHUNKS = 256  # Enough that reading the model is a small part of a pass, yet passes end.
BAD_IN_A_ROW = 5
_SMALL_SUMS = 100 << 20  # These go back after each chunk, so that no clock can change their bits.
_TRANSFER_RATE = 500e6  # Bytes of sums a second, from a worker into the total.


class Passage(NamedTuple):
    """Some chunks' way through a window, with the files of what they carried in and out."""

    window: range
    chunks: Sequence[Chunk]
    source: Path | None
    target: Path


class Consumer:
    """What a run does with its sums. By default it only lets them add up in the state's total."""

    def next_stop(self, position: int) -> int | None:
        """The next position at which all chunks before it must be finished, and none after."""
        return None

    def advance(self, chunks: float) -> None:
        """Hears of progress. A chunk counts in parts as it goes through the windows."""

    def take_window(self, passage: Passage, stats: ChunkStats) -> None:
        """Gets a pass's sums for one window. What it leaves in `stats` goes into the total."""

    def forget_pass(self, left_out: Mapping[int, str]) -> None:
        """The windows taken so far are void, since the pass starts again without these chunks."""

    def state_changed(self) -> None:
        """The state is consistent and has grown, so this is the time to save it."""

    def has_enough(self) -> bool:
        return False


class Loop:
    def __init__(
        self,
        runner: ModelRunner,
        checkpoint: Checkpoint,
        consumer: Consumer,
        lock: "threading.Lock | None" = None,
    ) -> None:
        """The checkpoint's state is changed in place, while `lock` is held and never halfway."""
        self._runner, self._state, self._lock = runner, checkpoint.state, lock
        self._checkpoint, self._consumer = checkpoint, consumer
        # Then all chunks make one pass, and its tasks are the same whichever chunks are bad.
        self._ordered = runner.setup.replays
        self._worthwhile = 0.0  # Chunks that take ten times as long as sending their sums back.

    def run(self, chunks: Iterator[Chunk]) -> None:
        """Goes on from the state, until the chunks end or the consumer has enough."""
        steps = self._steps(chunks)
        while not self._consumer.has_enough() and (step := next(steps, None)):
            self._runner.model.require_unchanged()
            uninterrupted(functools.partial(self._commit, step), self._lock)
            if isinstance(step, ChunkStats) and not self._ordered:
                self._report(step.left_out, self._state.total.left_out)
            self._consumer.state_changed()
            self._checkpoint.tidy()

    def _commit(self, step: Pass | ChunkStats) -> None:
        self._state.pending = step if isinstance(step, Pass) else None
        if isinstance(step, ChunkStats):
            self._state.total.add(step)
            step.drop_sums()

    def _steps(self, chunks: Iterator[Chunk]) -> Iterator[Pass | ChunkStats]:
        """Finished chunks in their order, and between them each pass as it gets further."""
        if not self._runner.setup.streaming:
            yield from self._through(range(self._runner.graph.nodes), chunks)
            return
        most, pending = 0, self._state.pending
        for first in chunks:
            most = most or self._pass_size()
            size = pending.chunks or most if pending else self._until_stop(first, most)
            batch = [first, *itertools.islice(chunks, size - 1)]
            fresh = Pass(len(batch), batch[-1].digest, self._runner.graph.digest)
            same = pending and (pending.digest, pending.graph) == (fresh.digest, fresh.graph)
            yield from self._pass(batch, pending if pending and same else fresh)
            pending = None

    def _pass_size(self) -> int:
        if self._ordered:
            return 1 << 31
        carried = [size for _, size in self._runner.windows()]
        # Three files at most: one being read, one being written, and the checkpoint's.
        fitting = free_bytes(self._checkpoint.folder) // 2 // (3 * max(carried) + 1)
        most = max(1, min(PASS_CHUNKS, fitting))
        log.info(
            "The model does not fit in memory, so it runs in %d parts, and is read once for "
            "every %d chunks.",
            *(len(carried), most),
        )
        return most

    def _pass(self, chunks: Sequence[Chunk], done: Pass) -> Iterator[Pass | ChunkStats]:
        runner, consumer = self._runner, self._consumer
        consumer.advance(len(chunks) * done.cut / runner.graph.nodes)
        windows = runner.windows(done.cut)
        while windows:
            window, _ = windows.pop(0)
            good = [chunk for chunk in chunks if chunk.number not in done.stats.left_out]
            carry, stats = self._checkpoint.new_file("carry").name, ChunkStats()
            for part in self._through(window, good, done.carry, carry, len(good)):
                stats.add(part)
                part.drop_sums()
            if stats.left_out and (window.start or self._ordered):
                # Those chunks have shaped earlier sums, so the pass starts again.
                left_out = done.stats.left_out | stats.left_out
                if self._ordered:
                    self._report(stats.left_out, left_out, len(chunks))
                consumer.forget_pass(left_out)
                consumer.advance(-len(good) * window.stop / runner.graph.nodes)
                done = dataclasses.replace(
                    done, cut=0, carry="", stats=ChunkStats(left_out=left_out)
                )
                windows = runner.windows()
                continue
            folder = self._checkpoint.folder
            source = folder / done.carry if done.carry else None
            consumer.take_window(Passage(window, good, source, folder / carry), stats)
            stats.add(done.stats)  # Not the other way: an interruption may still save `done`.
            done = dataclasses.replace(done, cut=window.stop, carry=carry, stats=stats)
            if windows:
                yield done
        yield dataclasses.replace(done.stats, taken=len(chunks), digest=done.digest)

    def _through(
        self,
        window: range,
        chunks: Iterable[Chunk],
        source: str = "",
        target: str = "",
        count: int = 0,
    ) -> Iterator[ChunkStats]:
        """Takes `count` chunks through a window, from one file of what they carry to another."""
        folder = self._checkpoint.folder
        with contextlib.ExitStack() as stack:
            if target:
                stack.enter_context(on_disk(folder))
            arriving = source and stack.enter_context((folder / source).open("rb"))
            leaving = target and stack.enter_context((folder / target).open("wb"))
            size = (folder / source).stat().st_size // max(count, 1) if source else 0
            tasks = (
                Task(batch, window, {c.position: arriving.read(size) for c in batch if arriving})
                for batch in self._batches(chunks)
            )
            for stats, carried, seconds, *_ in self._runner.run(tasks):
                if leaving:
                    leaving.writelines(carried.values())
                nbytes = 2 * sum(entry.squares.nbytes for entry in stats.matrix.values())
                self._worthwhile = (nbytes > _SMALL_SUMS) * 10 * nbytes / _TRANSFER_RATE / seconds
                passed = len(carried) + len(stats.left_out)
                self._consumer.advance(passed * len(window) / self._runner.graph.nodes)
                yield stats

    def _batches(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """A chunk a task, unless a device wants more, or sending sums takes a tenth of the time."""
        source, given, workers = iter(chunks), 0, len(self._runner.group.workers)
        for first in source:
            # Tasks grow with the work done, so that no worker is left with a long one at the end.
            size = 1 + min(int(self._worthwhile * workers), given // (4 * workers))
            size = 1 if self._ordered else size
            if fixed := self._runner.graph.task_chunks:
                size = fixed - first.position % fixed  # So that a resumed run has the same batches.
            size = self._until_stop(first, size)
            given += size
            yield [first, *itertools.islice(source, size - 1)]

    def _until_stop(self, first: Chunk, most: int) -> int:
        stop = self._consumer.next_stop(first.position)
        return min(most, stop - first.position) if stop else most

    def _report(self, found: Mapping[int, str], known: Mapping[int, str], of: int = 0) -> None:
        """Names the chunks just left out, and stops if that persists or befalls all `of` them."""
        model, shard = self._runner.model, self._runner.options.shard
        stride = shard[1] if shard else 1
        for number, weight in sorted(found.items()):
            log.warning("Chunk %d is left out: the input of %s is not finite.", number, weight)
            if all(number - back * stride in known for back in range(BAD_IN_A_ROW)):
                raise non_finite(model, known, f"{BAD_IN_A_ROW} chunks in a row")
        if of and len(known) == of:
            raise non_finite(model, known)


def non_finite(
    model: ModelSpec, left_out: Mapping[int, str], which: str = "every chunk"
) -> ModelError:
    weight = list(left_out.values())[-1]
    return ModelError(
        f"{model.paths[0]} gave NaN or infinity on {which}, at the input of {weight}; "
        "the usual cure is the model in BF16, since F16 overflows sooner."
    )

"""Runs a model that is larger than memory: a window of it, every chunk through that, the next.

What the chunks carry from one window to the next waits on disk.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from imatrix.collection.crew import Crew
from imatrix.collection.setup import Task
from imatrix.collection.tally import Chunk, Tally
from imatrix.formats.writing import on_disk

log = logging.getLogger(__name__)

# Enough that reading the model is a small part of a pass, and few enough that passes end.
PASS_CHUNKS = 256


@dataclasses.dataclass
class Pending:
    """A pass that has got as far as the node `cut`."""

    chunks: int
    digest: str  # Of its last chunk.
    graph: str
    cut: int = 0
    carry: str = ""  # The file of what its chunks carry there, in their order.
    tally: Tally = dataclasses.field(default_factory=Tally)


class Streamer:
    def __init__(self, crew: Crew, folder: Path, advance: Callable[[float], None]) -> None:
        """`advance` hears of progress, in chunks. The caller removes the files in `folder`."""
        self._crew, self._folder, self._advance = crew, folder, advance
        self._costs = crew.costs(len(crew.pool.workers))
        windows = self.windows(0)
        carried = max(size for _, size in windows)
        with on_disk(folder):
            folder.mkdir(exist_ok=True)
            free = shutil.disk_usage(folder).free
        # Three files at most: one being read, one being written, and the checkpoint's.
        self.pass_chunks = max(1, min(PASS_CHUNKS, free // 2 // (3 * carried + 1)))

    def windows(self, start: int) -> list[tuple[range, int]]:
        return list(self._crew.pool.call("windows", self._costs, self._crew.division.room, start))

    def run(self, chunks: Sequence[Chunk], pending: Pending | None) -> Iterator[Pending | Tally]:
        """One pass: its state after each window but the last, and then its Tally."""
        graph, digest = self._crew.graph, chunks[-1].digest
        pending = pending or Pending(len(chunks), digest, graph.digest)
        self._advance(len(chunks) * pending.cut / graph.nodes)
        windows = self.windows(pending.cut)
        while windows:
            window, _ = windows.pop(0)
            left_out = pending.tally.left_out
            good = [chunk for chunk in chunks if chunk.number not in left_out]
            name = f"carry-{secrets.token_hex(8)}"  # Never that of an older checkpoint's.
            share = Tally()
            for tally in self.through(window, good, pending.carry, name):
                share.add(tally)
            if share.left_out and window.start:
                # Earlier windows have summed those chunks, so the pass starts again.
                again = Tally(left_out=left_out | share.left_out)
                pending, windows = (
                    Pending(len(chunks), digest, graph.digest, tally=again),
                    self.windows(0),
                )
                self._advance(-len(good) * window.stop / graph.nodes)
                continue
            share.add(pending.tally)  # Not in place: an interruption may still save `pending`.
            pending = dataclasses.replace(pending, cut=window.stop, carry=name, tally=share)
            if windows:
                yield pending
        yield dataclasses.replace(pending.tally, taken=len(chunks), digest=digest)

    def through(
        self, window: range, chunks: Sequence[Chunk], source: str, target: str
    ) -> Iterator[Tally]:
        """Takes chunks through a window, from one file of what they carry to another."""
        with on_disk(self._folder), contextlib.ExitStack() as files:
            arriving = source and files.enter_context((self._folder / source).open("rb"))
            leaving = files.enter_context((self._folder / target).open("wb"))
            size = (self._folder / source).stat().st_size // max(len(chunks), 1)
            tasks = (
                Task(batch, window, {c.position: arriving.read(size) for c in batch if arriving})
                for batch in self._crew.batches(chunks)
            )
            for tally, carried in self._crew.run(tasks):
                leaving.writelines(carried.values())
                self._advance(len(carried) * len(window) / self._crew.graph.nodes)
                yield tally
            leaving.flush()
            os.fsync(leaving.fileno())


def discard_carries(folder: Path, keep: set[str]) -> None:
    for path in folder.glob("carry-*"):
        if path.name not in keep:
            path.unlink()


def flow(
    crew: Crew,
    chunks: Iterator[Chunk],
    folder: Path,
    advance: Callable[[float], None] = lambda chunks: None,
    limit: Callable[[int], int | None] = lambda position: None,
    pending: Pending | None = None,
) -> Iterator[Pending | Tally]:
    """Finished chunks in their order, streamed or not. None spans `limit` of its first position."""
    if not crew.setup.streaming:
        whole = range(crew.graph.nodes)
        for tally, _ in crew.run(Task(batch, whole) for batch in crew.batches(chunks, limit)):
            advance(tally.taken)
            yield tally
        return
    streamer = None
    for first in chunks:
        if streamer is None:
            streamer = Streamer(crew, folder, advance)
            log.info(
                "The model does not fit in memory, so it runs in %d parts, and is read once for "
                "every %d chunks.",
                *(len(streamer.windows(0)), streamer.pass_chunks),
            )
        size = streamer.pass_chunks
        if end := limit(first.position):
            size = min(size, end - first.position)
        batch = [first, *itertools.islice(chunks, (pending.chunks if pending else size) - 1)]
        if pending and (pending.digest, pending.graph) != (batch[-1].digest, crew.graph.digest):
            pending = None
        yield from streamer.run(batch, pending)
        pending = None

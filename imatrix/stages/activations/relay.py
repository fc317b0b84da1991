"""Turns a run, which pushes its batches, into an iterator from which a program pulls them."""

import queue
import threading
from collections.abc import Callable, Iterator

from imatrix.pipeline.sender import Batch
from imatrix.pipeline.stats import Chunk

_WAITING = 2  # Batches, beside the one that each worker is handing over.
_WANTS_CHUNK = "wants a chunk"
_FINISHED = "finished"


class Relay:
    """The run has a thread of its own, but its text is read on the thread that takes the batches.

    That text may come from the program's own iterator, such as a database's cursor, which need not
    work on any other. All waiting is on `SimpleQueue`s, which a Ctrl-C cannot leave locked.
    """

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Batch | BaseException | str] = queue.SimpleQueue()
        self._chunks: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(_WAITING):
            self._permits.put(True)
        self._thread: threading.Thread | None = None

    def offer(self, batch: Batch) -> None:
        """Waits for room. Whoever reads a worker's pipe calls it, so the worker waits too."""
        if self._permits.get():
            self._events.put(batch)
        else:
            self._permits.put(False)  # For the other workers.

    def batches(
        self, run: Callable[[Iterator[Chunk]], None], chunks: Iterator[Chunk]
    ) -> Iterator[Batch]:
        """All that are offered while `run` takes the chunks, and then any failure of it."""
        self._thread = threading.Thread(target=self._run, args=(run,), daemon=True)
        self._thread.start()
        while (event := self._events.get()) is not _FINISHED:
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, Batch):
                self._permits.put(True)
                yield event
            else:
                self._chunks.put(next(chunks, None))

    def release(self) -> None:
        """From now on nobody waits for the reader, and batches are dropped."""
        self._permits.put(False)
        self._chunks.put(None)

    def join(self) -> None:
        """Once the workers are gone, the run ends at once."""
        # The garbage collector may call this on any thread, and at exit, when threads stand still.
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1)

    def _run(self, run: Callable[[Iterator[Chunk]], None]) -> None:
        try:
            run(iter(self._next_chunk, None))
        except BaseException as error:
            self._events.put(error)
        else:
            self._events.put(_FINISHED)

    def _next_chunk(self) -> Chunk | None:
        self._events.put(_WANTS_CHUNK)
        return self._chunks.get()

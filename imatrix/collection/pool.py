"""Hands tasks to whichever worker is free, and gives their results back in the tasks' order."""

import collections
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

from imatrix.errors import EngineError

log = logging.getLogger(__name__)


class Caller(Protocol):
    """A `collection.worker.Worker` somewhere else."""

    def submit(self, method: str, *args: Any) -> Future[Any]: ...

    def close(self) -> None: ...


class WorkerLost(EngineError):
    """A worker's machine went away. Nothing is wrong with its task, which another can redo."""


class Pool:
    def __init__(self, workers: Iterable[Caller]) -> None:
        self.workers = list(workers)
        self._running: dict[Future[Any], Caller] = {}

    def call(self, method: str, *args: Any) -> Any:
        """On any one worker. Tasks are only made while one is idle, and may use it for this."""
        while True:
            worker = (self._idle() or self.workers)[0]
            try:
                return _done(worker.submit(method, *args)).result()
            except WorkerLost as loss:
                self._drop(worker, loss)

    def each(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        futures = [w.submit(method, *args) for w, args in zip(self.workers, arguments, strict=True)]
        return [_done(future).result() for future in futures]

    def map(self, method: str, tasks: Iterable[Any]) -> Iterator[Any]:
        """In order, so that sums are added the same way every time.

        A failure, of a task or of making one, is raised after the results that precede it.
        """
        source = iter(tasks)
        queue: collections.deque[list[Any]] = collections.deque()  # [task, its future or None]
        failure: Exception | None = None
        ended = False
        while queue or not ended:
            self._reap(queue)
            for item in queue:
                if item[1] is None and self._idle():
                    item[1] = self._start(method, item[0])
            # The limit bounds the memory that results take while they wait for a slow one.
            while not ended and self._idle() and len(queue) < 2 * len(self.workers):
                try:
                    task = next(source)
                except Exception as error:
                    ended, failure = True, None if isinstance(error, StopIteration) else error
                else:
                    queue.append([task, self._start(method, task) if self._idle() else None])
            if queue and queue[0][1] and queue[0][1] not in self._running:
                yield queue.popleft()[1].result()
            elif self._running:
                wait(self._running, 0.5, FIRST_COMPLETED)
        if failure:
            raise failure

    def keep(self, count: int) -> None:
        while len(self.workers) > count:
            self.workers.pop().close()

    def close(self) -> None:
        self.keep(0)

    def _idle(self) -> list[Caller]:
        busy = self._running.values()
        return [worker for worker in self.workers if worker not in busy]

    def _start(self, method: str, task: Any) -> Future[Any]:
        worker = self._idle()[0]
        future = worker.submit(method, task)
        self._running[future] = worker
        return future

    def _reap(self, queue: Iterable[list[Any]]) -> None:
        for future in [future for future in self._running if future.done()]:
            worker, error = self._running.pop(future), future.exception()
            if isinstance(error, WorkerLost):
                self._drop(worker, error)
                for item in queue:
                    item[1] = None if item[1] is future else item[1]
            elif error and worker in self.workers and len(self.workers) > 1:
                self.workers.remove(worker)  # It may be dead, and must not be asked again.
                worker.close()

    def _drop(self, worker: Caller, loss: WorkerLost) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            worker.close()
        if not self.workers:
            raise loss
        log.warning("%s Its chunks are done again elsewhere.", loss)


def _done(future: Future[Any]) -> Future[Any]:
    # In short waits, since Windows does not interrupt a long one for Ctrl-C.
    while not wait([future], 0.5).done:
        pass
    return future

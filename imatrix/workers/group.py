"""Hands tasks to whichever worker is free, and gives their results back in the tasks' order."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Generic, Protocol, TypeVar

from imatrix import interrupts
from imatrix.errors import EngineError
from imatrix.workers.messages import Call
from imatrix.workers.process import first_done

T = TypeVar("T")
R = TypeVar("R")
Task = TypeVar("Task")
Served = TypeVar("Served", covariant=True)

log = logging.getLogger(__name__)


class Handle(Protocol[Served]):
    """An object in a worker, as `process.Remote` has one."""

    def submit(self, request: Callable[[Served], R]) -> Future[R]: ...

    def close(self) -> None: ...


class WorkerLost(EngineError):
    """A worker's machine went away. Nothing is wrong with its task, which another can redo."""


@dataclasses.dataclass
class _Job:
    call: Call
    future: Future[Any] | None = None  # None while it needs a worker.


class WorkerGroup(Generic[T]):
    def __init__(self, workers: Iterable[Handle[T]]) -> None:
        self.workers = list(workers)
        self._running: dict[Future[Any], Handle[T]] = {}
        self._losses: list[str] = []

    def call(self, request: Callable[[T], R], prepare: Callable[[T], object] | None = None) -> R:
        """On the first idle worker. Tasks are only made while there is one, and may use it.

        `prepare` goes first on a worker that takes a lost one's place.
        """
        first = None
        while self.workers:
            worker = (self._idle() or self.workers)[0]
            try:
                if first:
                    first_done([worker.submit(first)]).result()
                return first_done([worker.submit(request)]).result()
            except WorkerLost as loss:
                self._drop(worker, loss)
                first = prepare
        raise self._nobody_left()

    def each(self, request: Callable[[T, Task], R], tasks: Mapping[Handle[T], Task]) -> list[R]:
        """Keeps only these workers, and calls them all. The results are those of the survivors."""
        for worker in [worker for worker in self.workers if worker not in tasks]:
            self.dismiss(worker)
        calls = {worker.submit(_call(request, tasks[worker])): worker for worker in self.workers}
        waiting = set(calls)
        while waiting:
            future = first_done(waiting)
            waiting.remove(future)
            try:
                future.result()
            except WorkerLost as loss:
                self._drop(calls.pop(future), loss)
        if not self.workers:
            raise self._nobody_left()
        return [future.result() for future in calls]

    def map(self, request: Callable[[T, Task], R], tasks: Iterable[Task]) -> Iterator[R]:
        """In order, so that sums are added the same way every time.

        A failure, of a task or of making one, is raised after the results that precede it.
        At most two tasks for each worker are under way or waiting for a slower one.
        """
        source = iter(tasks)
        queue: collections.deque[_Job] = collections.deque()
        failure: Exception | None = None
        ended = False
        while queue or not ended:
            if self._reap(queue):
                ended = True
            for job in queue:
                self._start(job)
            while not ended and self._idle() and len(queue) < 2 * len(self.workers):
                try:
                    queue.append(_Job(_call(request, next(source))))
                except StopIteration:
                    ended = True
                except Exception as error:
                    ended = True
                    failure = error
                else:
                    self._start(queue[-1])
            future = queue[0].future if queue else None
            if future and future not in self._running:
                queue.popleft()
                yield future.result()
            elif self._running:
                first_done(self._running)
            elif not self.workers and (queue or not ended):
                # A failed task takes its worker along, and is then the better explanation.
                errors = (job.future.exception() for job in queue if job.future)
                raise next(filter(None, errors), None) or self._nobody_left()
        if failure:
            raise failure

    def unordered(
        self, request: Callable[[T, Task], R], tasks: Iterable[Task], waiting: Callable[[], object]
    ) -> Iterator[R]:
        """For a few long tasks, whose results come as they are done. Worker n starts on task n.

        A failure is raised without waiting for the others. `waiting` is called often meanwhile.
        """
        jobs = [_Job(_call(request, task)) for task in tasks]
        while jobs:
            self._reap(jobs)
            for job in jobs:
                self._start(job)
            ended = [job.future for job in jobs if job.future and job.future not in self._running]
            jobs = [job for job in jobs if job.future not in ended]
            for future in sorted(ended, key=lambda future: bool(future.exception())):
                yield future.result()
            if self._running:
                with interrupts.deferred():
                    wait(self._running, 0.2, FIRST_COMPLETED)
                waiting()
            elif jobs:
                raise self._nobody_left()

    def close(self) -> None:
        self.shrink(0)

    def dismiss(self, worker: Handle[T]) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            worker.close()

    def shrink(self, count: int) -> None:
        while len(self.workers) > count:
            self.workers.pop().close()

    def _idle(self) -> list[Handle[T]]:
        busy = set(self._running.values())
        return [worker for worker in self.workers if worker not in busy]

    def _start(self, job: _Job) -> None:
        if not job.future and (idle := self._idle()):
            job.future = idle[0].submit(job.call)
            self._running[job.future] = idle[0]

    def _reap(self, queue: Collection[_Job]) -> bool:
        """Frees the workers that have finished. Tells whether a task in `queue` has failed."""
        failed = False
        for future in [future for future in self._running if future.done()]:
            worker = self._running.pop(future)
            error = future.exception()
            jobs = [job for job in queue if job.future is future]  # None after an abandoned map.
            if isinstance(error, WorkerLost):
                self._drop(worker, error)
                for job in jobs:
                    job.future = None
            elif error:
                failed |= bool(jobs)
                if jobs or len(self.workers) > 1:
                    self.dismiss(worker)  # It may be dead, and must not be asked again.
        return failed

    def _drop(self, worker: Handle[T], loss: WorkerLost) -> None:
        self.dismiss(worker)
        if str(loss) not in self._losses:  # All workers of a machine say the same.
            self._losses.append(str(loss))
            log.warning("%s Any that are left take over its work.", loss)

    def _nobody_left(self) -> EngineError:
        return EngineError(" ".join([*self._losses[-1:], "No worker is left."]))


def _call(request: Callable[[Any, Task], Any], task: Task) -> Call:
    return Call.of(lambda worker: request(worker, task))

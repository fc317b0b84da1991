"""An object in a process of its own.

A failed assertion in ggml aborts its process, and a graph cannot be interrupted. In a worker
the first becomes an error, and the second a `close()` that returns at once.
"""

import collections
import contextlib
import itertools
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import IO, Any, Generic, Self, TypeVar

from imatrix import builds, interrupts
from imatrix.errors import CrashError, EngineError
from imatrix.options.run import Launch
from imatrix.workers import messages
from imatrix.workers.messages import Call

T = TypeVar("T")
R = TypeVar("R")

_SERVE = "import imatrix.workers.serving as worker; worker.serve()"
_ENGINE = "the engine's process"
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)  # The second is Windows' exit status.
_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Remote(Generic[T]):
    """Builds `package.module:Class` in a worker process, and calls its methods in order.

    A call is written `remote.call(lambda it: it.method(...))`, with nothing else in the lambda.
    """

    def __init__(
        self,
        target: str,
        launch: Launch = Launch(),  # noqa: B008
        *,
        on_report: Callable[[Any], None] = lambda value: None,
        environment: Mapping[str, str] | None = None,
        name: str = _ENGINE,
    ) -> None:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE, target],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={
                **os.environ,
                **dict.fromkeys(_BLAS_THREADS, "1"),
                "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
                "PYTHONDEVMODE": "1" if sys.flags.dev_mode else "",
                "GGML_NO_BACKTRACE": "1",  # Else an abort starts a debugger.
                "IMATRIX_VERBOSE": "1" if launch.verbose else "",
                **({builds.VARIABLE: os.fspath(launch.llama_cpp)} if launch.llama_cpp else {}),
                **(environment or {}),
            },
            # Ctrl-C goes to the caller alone, which then decides what to save.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.pid = process.pid
        # Apart from this object, so that the threads do not keep a forgotten worker alive.
        self._pipes = _Pipes(process, name, launch, on_report)
        self._end = weakref.finalize(self, self._pipes.end)

    def submit(self, request: Callable[[T], R]) -> Future[R]:
        return self._pipes.submit(Call.of(request))

    def call(self, request: Callable[[T], R]) -> R:
        return first_done([self.submit(request)]).result()

    def close(self) -> None:
        """Ends the process at once, whatever it is doing."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def first_done(futures: Collection[Future[R]]) -> Future[R]:
    """Takes signals between short waits, since a wait holds the futures' locks for a moment."""
    with interrupts.deferred():
        while not (done := wait(futures, 0.1, FIRST_COMPLETED).done):
            interrupts.check()
    return done.pop()


class _Pipes:
    """A thread for each of a process's pipes, so that its caller is never blocked by one."""

    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        name: str,
        launch: Launch,
        on_report: Callable[[Any], None],
    ) -> None:
        self._process = process
        self._name = name
        self._on_report = on_report
        self._llama_cpp = launch.llama_cpp
        self._ready = False
        self._requests: queue.SimpleQueue[messages.Packed | None] = queue.SimpleQueue()
        self._tickets = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._failure: BaseException | None = None
        self._last_words: collections.deque[str] = collections.deque(maxlen=2)
        self._listener = _started(self._listen, process.stderr, launch.verbose)
        self._others = _started(self._write, process.stdin), _started(self._read, process.stdout)

    def submit(self, call: Call) -> Future[Any]:
        ticket = next(self._tickets)
        future = Future[Any]()
        self._waiting[ticket] = future
        self._requests.put(messages.pack((ticket, call)))
        self._fail_waiting()
        return future

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.put(None)
        # The garbage collector may call this on any thread.
        for thread in {self._listener, *self._others} - {threading.current_thread()}:
            thread.join(1)

    def _write(self, stream: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stream:  # `_read` tells of a death.
            while packed := self._requests.get():
                messages.send(stream, packed)
                del packed

    def _read(self, stream: IO[bytes]) -> None:
        try:
            with stream:
                while self._deliver(stream):
                    pass
            self._failure = self._cause_of_death()
        except BaseException as error:  # Of `on_report`, which may be the user's own function.
            self._failure = error
        self._fail_waiting()

    def _deliver(self, stream: IO[bytes]) -> bool:
        try:
            ticket, value = messages.receive(stream)
        except (OSError, EOFError, pickle.UnpicklingError):
            return False
        if ticket == messages.READY:
            self._ready = True
        elif ticket == messages.REPORT:
            self._on_report(value)
        elif isinstance(value, Exception):
            self._waiting.pop(ticket).set_exception(value)
        else:
            self._waiting.pop(ticket).set_result(value)
        return True

    def _fail_waiting(self) -> None:
        with contextlib.suppress(KeyError):
            while self._failure:
                self._waiting.popitem()[1].set_exception(self._failure)

    def _listen(self, stream: IO[bytes], verbose: bool) -> None:
        with stream:
            for line in (raw.decode(errors="replace") for raw in stream):
                if line.strip():
                    self._last_words.append(line.strip())
                if verbose and sys.stderr:
                    with contextlib.suppress(OSError, ValueError):
                        sys.stderr.write(line)

    def _cause_of_death(self) -> EngineError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        status = self._process.wait()
        self._listener.join(1)
        if status < 0 and -status == signal.SIGKILL:
            return CrashError(f"{self._name} was killed, most likely for lack of memory")
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        words = " ".join(self._last_words) or "run again with --verbose for its log"
        death = f"{self._name} died ({how}): {words}"
        if self._name == _ENGINE and status in _ILLEGAL_INSTRUCTION:
            return builds.find(self._llama_cpp).for_another_cpu()
        if self._name == _ENGINE and not self._ready:  # It was loading and proving the build.
            return builds.find(self._llama_cpp).crashed(death)
        return CrashError(death)


def _started(target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread

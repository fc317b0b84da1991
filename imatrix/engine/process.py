"""An object in a process of its own.

A failed assertion in ggml aborts its process, and a graph cannot be interrupted. In a worker
the first becomes an error, and the second a `close()` that returns at once.
"""

import collections
import contextlib
import faulthandler
import importlib
import mmap
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, Self

from imatrix.errors import EngineError, ImatrixError

_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_LARGE = 64 << 10
_replies: IO[bytes] | None = None  # Set in a worker.
_replying = threading.Lock()


class Remote:
    """Builds `package.module:Class` in a worker process, and calls its methods in order."""

    def __init__(
        self,
        target: str,
        *args: Any,
        threads: int = 1,
        verbose: bool = False,
        on_report: Callable[[Any], None] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={
                **os.environ,
                **dict.fromkeys(_BLAS_THREADS, str(threads)),
                "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
                "PYTHONDEVMODE": "1" if sys.flags.dev_mode else "",
                "GGML_NO_BACKTRACE": "1",  # Else an abort starts a debugger.
                "IMATRIX_VERBOSE": "1" if verbose else "",
                **(environment or {}),
            },
            # Ctrl-C goes to the caller alone, which then decides what to save.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._on_report = on_report
        self._last_words: collections.deque[str] = collections.deque(maxlen=2)
        self._listener = threading.Thread(
            target=_listen, args=(self._process.stderr, self._last_words, verbose), daemon=True
        )
        self._listener.start()
        self._calls = ThreadPoolExecutor(1)
        self._kill = weakref.finalize(self, _kill, self._process)
        self._built = self._calls.submit(self._exchange, target, args)

    @property
    def pid(self) -> int:
        return self._process.pid

    def submit(self, method: str, *args: Any) -> Future[Any]:
        return self._calls.submit(self._once_built, method, args)

    def call(self, method: str, *args: Any) -> Any:
        return self.submit(method, *args).result()

    def close(self) -> None:
        """Ends the process at once, whatever it is doing."""
        self._kill()
        self._calls.shutdown(cancel_futures=True)
        self._listener.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _once_built(self, method: str, args: tuple[Any, ...]) -> Any:
        self._built.result()
        return self._exchange(method, args)

    def _exchange(self, name: str, args: tuple[Any, ...]) -> Any:
        assert self._process.stdin and self._process.stdout
        while True:
            try:
                if name:
                    _send(self._process.stdin, (name, args))
                kind, value = _read(self._process.stdout)
            except (OSError, ValueError, EOFError, pickle.UnpicklingError):
                raise EngineError(self._cause_of_death()) from None
            if kind == "result":
                return value
            if kind == "error":
                raise value
            name = ""
            if self._on_report:
                self._on_report(value)

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        status = self._process.wait()
        self._listener.join(1)
        if status < 0 and -status == signal.SIGKILL:
            return "the engine's process was killed, most likely for lack of memory"
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        words = " ".join(self._last_words) or "run again with --verbose for its log"
        return f"the engine's process died ({how}): {words}"


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout):
        assert pipe
        with contextlib.suppress(OSError):
            pipe.close()


def _listen(stream: IO[bytes], last_words: collections.deque[str], verbose: bool) -> None:
    with stream:
        for raw in stream:
            line = raw.decode(errors="replace")
            if verbose:
                sys.stderr.write(line)
            if line.strip():
                last_words.append(line.strip())


def returnable(size: int) -> mmap.mmap:
    """Zeroed memory that goes back to the system once it is dropped, as the heap's need not."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def _send(stream: IO[bytes], message: object) -> None:
    """Large arrays follow the pickle as they are."""
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes >= _LARGE:
            large.append(view)
        return view.nbytes < _LARGE

    body = pickle.dumps(message, 5, buffer_callback=is_small)
    pickle.dump((body, [view.nbytes for view in large]), stream, 5)
    stream.writelines(large)
    stream.flush()


def _read(stream: IO[bytes]) -> Any:
    body, sizes = pickle.load(stream)
    large = [returnable(size) for size in sizes]
    for buffer in large:
        if stream.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise EOFError
    return pickle.loads(body, buffers=large)


def _reply(kind: str, value: object) -> None:
    if _replies:
        with _replying:
            _send(_replies, (kind, value))


def report(value: object) -> None:
    """In a worker: hands `value` to the caller's `on_report` while a call is under way."""
    _reply("report", value)


def serve() -> None:
    """A worker's whole life."""
    global _replies
    faulthandler.disable()  # Its dump would come after the last words of an abort.
    # C code prints to descriptor 1, so replies leave by a copy of it.
    _replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(requests,), daemon=True).start()
    served = None

    def answer(name: str, args: tuple[Any, ...]) -> Any:
        nonlocal served
        if served is not None:
            return getattr(served, name)(*args)
        module, _, attribute = name.partition(":")
        served = getattr(importlib.import_module(module), attribute)(*args)
        return None

    while True:
        try:
            _reply("result", answer(*requests.get()))
        except ImatrixError as error:
            _reply("error", error)
        except Exception as error:
            failure = EngineError(f"the engine's process failed: {type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            _reply("error", failure)


def _receive(requests: "queue.SimpleQueue[Any]") -> None:
    try:
        while True:
            requests.put(_read(sys.stdin.buffer))
    except EOFError:
        pass  # The caller is gone, even if by kill -9: do not outlive it.
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)

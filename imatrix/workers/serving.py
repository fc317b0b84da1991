"""A worker's side: builds one object, and answers the calls that come on standard input."""

import faulthandler
import gc
import os
import pkgutil
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, Any

from imatrix.errors import EngineError, ImatrixError
from imatrix.workers import messages

_replies: IO[bytes] | None = None  # Set in a worker.
_replying = threading.Lock()


def serve() -> None:
    """A worker's whole life."""
    global _replies
    faulthandler.disable()  # Its dump would come after the last words of an abort.
    # C code prints to descriptor 1, so replies leave by a copy of it.
    _replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Built first, since on Windows a thread that reads standard input hangs NumPy's import.
    served: Future[Any] = Future()
    gc.disable()  # What imports make lives to the end, so no collection need ever look at it.
    try:
        served.set_result(pkgutil.resolve_name(sys.argv[1])())
    except Exception as error:
        served.set_exception(error)
    gc.freeze()
    gc.enable()
    _reply(messages.READY, None)
    requests: queue.SimpleQueue[tuple[int, messages.Call]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(requests,), daemon=True).start()

    def answer(ticket: int, call: messages.Call) -> None:
        _answer(ticket, lambda: call(served.result()))

    while True:
        answer(*requests.get())


def report(value: object) -> None:
    """In a worker: hands `value` to the caller's `on_report` while a call is under way."""
    _reply(messages.REPORT, value)


def _answer(ticket: int, compute: Callable[[], Any]) -> None:
    """A method that returns a future is answered once that is done, and others are meanwhile."""
    try:
        result = compute()
        if isinstance(result, Future):
            result.add_done_callback(lambda done: _answer(ticket, done.result))
        else:
            _reply(ticket, result)
    except ImatrixError as error:
        _reply(ticket, error)
    except Exception as error:
        failure = EngineError(f"the engine's process failed: {type(error).__name__}: {error}")
        failure.add_note(traceback.format_exc())
        _reply(ticket, failure)


def _reply(ticket: int | str, value: object) -> None:
    if _replies:
        with _replying:
            messages.send(_replies, messages.pack((ticket, value)))


def _receive(requests: "queue.SimpleQueue[Any]") -> None:
    try:
        while True:
            requests.put(messages.receive(sys.stdin.buffer))
    except EOFError:
        pass  # The caller is gone, even if by kill -9: do not outlive it.
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)

"""Signals that stop a command without cutting short a save, or code that holds a lock.

The library installs no handler. `uninterrupted` protects its work from Python's own Ctrl-C.
"""

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which stop a command as Ctrl-C does but have their own exit status."""


class _State(threading.local):
    """Handlers run on the main thread, so only its state ever holds a signal."""

    deferring = False
    signalled = False
    waiting: KeyboardInterrupt | None = None


_state = _State()


def install() -> None:
    """The first signal stops the command, and later ones are ignored while it saves."""

    def handle(number: int, _: object) -> None:
        if not _state.signalled:
            _state.signalled = True
            _state.waiting = KeyboardInterrupt() if number == signal.SIGINT else Terminated()
            if not _state.deferring:
                check()

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        # What is ignored stays so: that is how nohup and a shell's & work.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), handle)


def check() -> None:
    """Raises a signal that is waiting. Call it where no lock is held."""
    waiting = _state.waiting
    _state.waiting = None
    if waiting:
        raise waiting


@contextlib.contextmanager
def deferred(deferring: bool = True) -> Iterator[None]:
    """Signals wait for a `check`, or for the block's end. `False` lifts that around a long read."""
    before = _state.deferring
    _state.deferring = deferring
    try:
        check()
        yield
    finally:
        _state.deferring = before
    check()


def uninterrupted(action: Callable[[], T], turn: "threading.Lock | None" = None) -> T:
    """Runs `action` to its end, holding any `turn`, and only then raises a Ctrl-C of that time.

    It runs on another thread, which KeyboardInterrupt cannot strike. `threading.Thread` and futures
    will not do, since an interruption can leave their locks held.
    """
    outcome: list[tuple[Any, BaseException | None]] = []
    running = threading.Lock()
    interruption = None

    def run() -> None:
        try:
            with turn or contextlib.nullcontext():
                outcome.append((action(), None))
        except BaseException as error:
            outcome.append((None, error))
        running.release()

    running.acquire()
    _thread.start_new_thread(run, ())
    while not outcome:
        try:
            running.acquire(timeout=0.5)
        except KeyboardInterrupt as error:
            interruption = error
    result, failure = outcome.pop()
    if raised := interruption or failure:
        raise raised
    return result  # type: ignore[no-any-return]

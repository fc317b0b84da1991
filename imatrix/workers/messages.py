"""What passes between a worker and its caller: calls one way, and replies the other."""

import dataclasses
import mmap
import pickle
from collections.abc import Callable
from typing import IO, Any

# In place of a call's ticket: a report during a call, and the word that the object is built.
REPORT = "report"
READY = "ready"
_LARGE = 64 << 10

Packed = list[bytes | memoryview]


@dataclasses.dataclass(frozen=True)
class Call:
    """What `lambda worker: worker.method(...)` does, in a form that can be pickled.

    Callers write the lambda, since a type checker can follow that into the worker's class.
    """

    method: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    @staticmethod
    def of(request: Callable[[Any], Any]) -> "Call":
        call: Call = request(_Recorder())
        return call

    def __call__(self, target: Any) -> Any:
        return getattr(target, self.method)(*self.args, **self.keywords)


class _Recorder:
    def __getattr__(self, method: str) -> Callable[..., Call]:
        return lambda *args, **keywords: Call(method, args, keywords)


def returnable(size: int) -> mmap.mmap:
    """Zeroed memory that goes back to the system once it is dropped, as the heap's need not."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def pack(message: object) -> Packed:
    """Large arrays follow the pickle as they are."""
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _LARGE:
            large.append(view)
        return view.nbytes < _LARGE

    body = pickle.dumps(message, 5, buffer_callback=is_small)
    return [pickle.dumps((len(body), [view.nbytes for view in large]), 5), body, *large]


def send(stream: IO[bytes], packed: Packed) -> None:
    stream.writelines(packed)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    length, sizes = pickle.load(stream)
    body = stream.read(length)
    large = [returnable(size) for size in sizes]
    for buffer in large:
        if stream.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise EOFError
    return pickle.loads(body, buffers=large)

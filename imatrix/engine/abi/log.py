"""llama.cpp's log, and the facts that only its wording gives."""

import collections
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from imatrix.errors import EngineError

_COMPUTE = re.compile(r"(\S+) compute buffer size = *([\d.]+) MiB")
_CACHE = re.compile(r": size = *([\d.]+) MiB \(")
# A cache that is not allocated logs a buffer of 0, and its true size in a line of its own.
_ANY_BUFFER = re.compile(r"(?:(?:compute|output) buffer|:|layers = \d+,) size = *([\d.]+) MiB")
_TENSOR = re.compile(
    r"^\[ *\d+/ *(?P<total>\d+)\] (?P<name>.+?) +- \[(?P<shape>[\d, ]+)\], "
    r"type = +(?P<source>\w+), (?P<sizes>size = .* MiB(?: \((?P<type>\w+)\))?$)?",
    re.MULTILINE,
)
_FALLBACK = re.compile(r"^warning: (.+?) +- ncols .*?required for type +(\w+)\)", re.MULTILINE)

_errors: collections.deque[str] = collections.deque(maxlen=8)
_listeners: list[Callable[[str], None]] = []
_verbose = bool(os.environ.get("IMATRIX_VERBOSE"))


def receiver(error: int, continued: int) -> Callable[[int, bytes, object], None]:
    """The callback for a build in which these are the numbers of two levels."""
    is_error = False

    def receive(level: int, raw: bytes, _: object) -> None:
        nonlocal is_error
        if level != continued:
            is_error = level == error
        text = raw.decode(errors="replace")
        if is_error and text.strip():
            _errors.append(text.strip())
        # Errors go out too, since they are all that explains an abort that follows.
        if _verbose or is_error:
            print(text, end="", file=sys.stderr, flush=True)
        for listener in _listeners:
            listener(text)

    return receive


@contextlib.contextmanager
def listening(callback: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(callback)
    try:
        yield
    finally:
        _listeners.remove(callback)


def last_errors() -> str:
    """What llama.cpp has logged as errors since this was last asked."""
    text = "; ".join(dict.fromkeys(_errors))
    _errors.clear()
    return text or "llama.cpp gave no reason"


def quantizing_error() -> str:
    return last_errors().rpartition("failed to quantize: ")[2]


def is_out_of_memory(error: str) -> bool:
    return any(sign in error for sign in ("allocate", "out of memory", "bad_alloc"))


class Buffers(NamedTuple):
    """A context's memory, in bytes."""

    cache: int  # Keys, values and recurrent state of all blocks.
    compute: dict[str, int]  # By buffer name: the graph's results, the logits among them.
    total: int  # Of these and the smaller buffers, with what the log may have rounded away.


def buffers(text: str, has_cache: bool) -> Buffers:
    """From what was logged while a context was made."""
    caches = _CACHE.findall(text)
    compute = _COMPUTE.findall(text)
    if not compute or (has_cache and not caches):
        raise _unreadable("the sizes of a context's buffers")
    return Buffers(
        cache=round(sum(map(float, caches)) * 2**20),
        compute={buffer: round(float(amount) * 2**20) for buffer, amount in compute},
        total=sum(math.ceil((float(each) + 0.005) * 2**20) for each in _ANY_BUFFER.findall(text)),
    )


class Planned(NamedTuple):
    """What the quantizer would do with a tensor. Types go by their names."""

    name: str
    elements: int
    source: str
    type: str
    intended: str | None  # The type that it fell back from.


def dry_run(text: str, pruned: int = 0) -> list[Planned]:
    lines = list(_TENSOR.finditer(text))
    # A line with two sizes is of a tensor that changes, and must name the new type.
    whole = all(line["sizes"] and (line["type"] or "->" not in line["sizes"]) for line in lines)
    if not lines or len(lines) + pruned != int(lines[0]["total"]) or not whole:
        raise _unreadable("every tensor's type")
    intended = {name: wanted.upper() for name, wanted in _FALLBACK.findall(text)}
    return [
        Planned(
            name=line["name"],
            elements=math.prod(map(int, line["shape"].split(","))),
            source=line["source"].upper(),
            type=(line["type"] or line["source"]).upper(),
            intended=intended.get(line["name"]),
        )
        for line in lines
    ]


def _unreadable(fact: str) -> EngineError:
    return EngineError(
        f"This llama.cpp's log does not give {fact} in words that imatrix knows; "
        "upgrade imatrix, or use another build."
    )

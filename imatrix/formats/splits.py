"""A split model's parts, NAME-00001-of-00003.gguf, as llama.cpp names and fills them."""

import re
from collections.abc import Iterable

_NAME = re.compile(r"(.*?)(?:(?:-[0-9]{5}-of-([0-9]{5}))?\.gguf)?", re.DOTALL)


def stem(name: str) -> str:
    """A name or path without its `.gguf`, and without its numbers if it is a part's."""
    return _parse(name)[1]


def count(name: str) -> int | None:
    """How many parts the name speaks of. None if it is not a part's."""
    digits = _parse(name)[2]
    return int(digits) if digits else None


def part_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def all_parts(name: str) -> list[str]:
    """The names of the whole model, given that of any part or of its only file."""
    parts = count(name)
    return part_names(stem(name), parts) if parts else [name]


def divide(sizes: Iterable[int], limit: int) -> list[int]:
    """How many tensors of these sizes each part takes. One above the limit has a part alone."""
    counts: list[int] = []
    room = 0
    for size in sizes:
        if not counts or size > room:
            counts.append(0)
            room = limit
        counts[-1] += 1
        room -= size
    return counts


def _parse(name: str) -> re.Match[str]:
    match = _NAME.fullmatch(name)
    assert match  # All but the stem is optional.
    return match

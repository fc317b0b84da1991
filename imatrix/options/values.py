"""The kinds of values that many options share."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from imatrix.errors import OptionError
from imatrix.options.declaring import Value
from imatrix.units import parse_size

FilePath = str | os.PathLike[str]

INT32_MAX = 2**31 - 1
_SYNONYMS = {
    **dict.fromkeys(("true", "enabled", "1"), "on"),
    **dict.fromkeys(("false", "disabled", "0"), "off"),
    "-1": "auto",
}


def integer(lowest: int, highest: int = INT32_MAX) -> Value:
    def read(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = lowest - 1
        if isinstance(value, bool) or not lowest <= number <= highest:
            limit = "up" if highest >= INT32_MAX else f"to {highest:,}"
            raise ValueError(f"a whole number from {lowest} {limit}")
        return number

    return Value(read, "int", int)


def real(lowest: float = -math.inf) -> Value:
    def read(value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError("a number")
        if number < lowest:
            raise ValueError("a number that is not negative")
        return number

    return Value(read, "float", float)


def choice(names: Sequence[str], python: str = "str") -> Value:
    def read(value: Any) -> str:
        name = str(value).lower()
        if (name := _SYNONYMS.get(name, name)) not in names:
            raise ValueError("one of " + ", ".join(names))
        return name

    return Value(read, python)


def several(
    read_one: Callable[[Any], Any], split: Callable[[str], list[str]], most: int = 4096
) -> Callable[[Any], tuple[Any, ...]]:
    """Reads one value, a list of values, or texts that each hold several."""

    def read(value: Any) -> tuple[Any, ...]:
        items: list[Any] = []
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        for item in value if is_list else [value]:
            items += split(item) if isinstance(item, str) else [item]
        if len(items) > most:
            raise ValueError(f"at most {most} values")
        return tuple(read_one(item) for item in items)

    return read


def as_paths(*items: Any) -> tuple[FilePath, ...]:
    """Paths, whether given one by one or in lists."""
    lists = (item if isinstance(item, list | tuple) else [item] for item in items)
    paths = tuple(path for each in lists for path in each)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"Expected a file's path, not {path!r:.60}; for text, use texts=.")
    return paths


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def as_given(value: Any) -> Any:
    return value


SWITCH = Value(_switch, "bool", bool)
PATH = Value(as_given, "FilePath")
PATHS = Value(as_paths, "FilePath | Sequence[FilePath]", list[str])
SIZE = Value(parse_size, "int | str")

"""JSON inside strings. Datasets serialize whatever has no fixed shape."""

import ast
import json
import warnings
from collections.abc import Iterator
from typing import Any

_LONGEST_LITERAL = 100_000  # Python's parser takes a hundred bytes of memory for each character.


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    def plain(odd: Any) -> Any:  # Jinja's `map` gives a generator, whose str is its address.
        return list(odd) if isinstance(odd, Iterator) else str(odd)

    return json.dumps(value, ensure_ascii=ensure_ascii, default=plain, **layout)


def parsed(value: Any) -> Any:
    """What a string holds as JSON or as Python prints it, and otherwise the value itself."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        if len(value) > _LONGEST_LITERAL or not value.lstrip().startswith(("{", "[")):
            return value
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


def objects(value: Any) -> list[dict[str, Any]] | None:
    """One object or a list of them, possibly serialized. None if it is anything else."""
    value = parsed(value) or []
    if isinstance(value, str):
        return _one_after_another(value.strip())
    items = [parsed(item) for item in value] if isinstance(value, list | tuple) else [value]
    return items if all(isinstance(item, dict) for item in items) else None


def _one_after_another(text: str) -> list[dict[str, Any]] | None:
    found = []
    while text.startswith("{"):
        try:
            item, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return None
        found.append(item)
        text = text[end:].lstrip(", \t\n")
    return None if text else found

"""Compares tool calls without knowing any model's format: the base's call shows what is right."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

_OPENING = re.compile(r"[<\[{]")
_TAG = re.compile(r"</?[^<>=\s]+|\[/?[A-Z_]+\]")


class Call(NamedTuple):
    content: str
    """Without blanks between its parts, and with the keys of JSON in order."""
    form: frozenset[str]
    """Its tags, and the keys of its JSON objects. A client's parser looks for those."""


def find(answer: str, names: Sequence[str]) -> Call | None:
    """A call names a tool inside some markup. Words before the markup are no part of it."""
    opening = _OPENING.search(answer)
    rest = answer[opening.start() :] if opening else ""
    if not any(name in rest for name in names):
        return None
    content = []
    form = set()
    while rest:
        before, brace, after = rest.partition("{")
        content += before.split()
        form.update(_TAG.findall(before))
        try:
            value, end = json.JSONDecoder().raw_decode(brace + after)
        except (ValueError, RecursionError):
            content.append(brace)
            rest = after
            continue
        content.append(json.dumps(value, sort_keys=True))
        form.add("JSON")
        if any(name in value.values() for name in names):  # Otherwise its keys are the arguments'.
            form.update(value)
        rest = after[end - 1 :]
    return Call("".join(content), frozenset(form))


def compared(base: Call, other: Call | None) -> str:
    """One of "same", "other", "malformed" and "none"."""
    if other is None:
        return "none"
    if other.content == base.content:
        return "same"
    return "other" if other.form >= base.form else "malformed"

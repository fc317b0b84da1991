"""Our own metadata in a GGUF imatrix: a version and a JSON text, which llama.cpp ignores.

Beside the matrix's `metadata`, the text has `heads`, into how many an entry with a single count
divides, and `guessed`, the matrices whose count of 1 only makes llama.cpp use a guess.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from imatrix.formats.binary import Malformed, damaged
from imatrix.matrix import HEAD_COUNTS, Entry, Imatrix

VERSION = 1
VERSION_KEY = "imatrix.notes.version"
JSON_KEY = "imatrix.notes.json"
MAX_BYTES = 1 << 24
MAX_DEPTH = 32
MAX_SHARDS = 1 << 20


def has_one_count(entry: Entry) -> bool:
    """Whether the file holds the entry's heads end to end, as a single matrix."""
    return entry.per_head and bool((entry.counts == entry.counts[0]).all())


def encode(matrix: Imatrix) -> str:
    """The JSON text; a ValueError or TypeError if it could not be read again."""
    notes = {
        "heads": {name: entry.matrices for name, entry in matrix.items() if has_one_count(entry)},
        "guessed": {name: entry.guessed for name, entry in matrix.items() if entry.guessed},
        "metadata": _with_heads_as(str, matrix.metadata),
    }
    text = json.dumps(notes, sort_keys=True, separators=(",", ":"), allow_nan=False)
    _parse(text)
    return text


def apply(version: Any, text: object, matrix: Imatrix) -> None:
    """Gives a matrix that was just read its metadata, its heads and its guesses."""
    if _is_count(version) and version > VERSION:
        raise Malformed(
            f"has metadata of version {version}, and this release reads up to {VERSION}; "
            "upgrade imatrix"
        )
    if version != VERSION or not isinstance(text, str):
        raise damaged(f"{VERSION_KEY} or {JSON_KEY} is missing or invalid")
    try:
        notes = _parse(text)
    except ValueError as problem:
        raise damaged(f"{JSON_KEY} is invalid ({problem})") from None
    matrix.metadata = _with_heads_as(int, notes["metadata"])
    # Notes on an entry that is gone are left over from a tool that removed it and kept the keys.
    for name in notes["heads"].keys() & matrix.keys():
        heads = notes["heads"][name]
        if matrix[name].matrices != 1 or heads < 1 or matrix[name].columns % heads:
            raise damaged(f"{name!r} does not divide into {heads} heads")
        matrix.entries[name] = matrix[name].split(heads, per_head=True)
    for name in notes["guessed"].keys() & matrix.keys():
        entry = matrix[name]
        rows = notes["guessed"][name]
        if rows and max(rows) >= entry.matrices:
            raise damaged(f"{name!r} has no matrix {max(rows)} to be guessed")
        entry.guess = entry.importance
        entry.squares[rows] = entry.counts[rows] = 0
        if entry.sums is not None:
            entry.sums[rows] = 0


def _with_heads_as(kind: type, metadata: dict[str, Any]) -> dict[str, Any]:
    """The model's count of heads is a number, which the file holds as a text."""
    model = metadata.get("model")
    if not isinstance(model, dict) or "heads" not in model:
        return metadata
    model = dict(model)
    heads = str(model.pop("heads"))
    if re.fullmatch("[0-9]{1,9}", heads):
        model["heads"] = kind(heads)
    return metadata | {"model": model}


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 32


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _list_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(valid, value))


def _dict_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(valid, value.values()))


def _is_shard(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and _is_count(value.get("index"))
        and _is_count(value.get("count"))
        and 1 <= value["index"] <= value["count"] <= MAX_SHARDS
        and _is_text(value.get("run"))
    )


def _is_source(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and _is_text(value.get("name"))
        and _list_of(_is_text)(value.get("content"))
    )


def _is_shallow(value: Any, depth: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_shallow(item, depth - 1) for item in items)


_PARTS = {
    "heads": _dict_of(_is_count),
    "guessed": _dict_of(_list_of(_is_count)),
    "metadata": _dict_of(_is_shallow),
}
_METADATA = {
    "model": _dict_of(_is_text),
    "settings": _dict_of(_is_shallow),
    "run": _dict_of(_is_shallow),
    "neutral": _list_of(_is_text),
    "unfinished": _list_of(_is_text),
    "sources": _list_of(_is_source),
    "shard": _is_shard,
    "shards": _list_of(_is_shard),
    "n_layer_nextn": _is_count,
    HEAD_COUNTS: _dict_of(_is_count),
}


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES} bytes long")
    try:
        notes = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(notes, dict):
        raise ValueError("it is not an object")
    for key, valid in _PARTS.items():
        if not valid(notes.get(key)):
            raise ValueError(f"{key!r} is malformed")
    notes["metadata"] = {key: item for key, item in notes["metadata"].items() if item is not None}
    for key, valid in _METADATA.items():
        if key in notes["metadata"] and not valid(notes["metadata"][key]):
            raise ValueError(f"{key!r} is malformed")
    return notes

"""Reads llama.cpp's texts for layers, devices, shares and rules."""

import csv
import re
from collections.abc import Callable, Mapping
from typing import Any

from imatrix.options.declaring import Value
from imatrix.options.values import INT32_MAX, integer, real, several

ALL_LAYERS = -2  # As on llama.cpp's command line, where -1 means auto.
_MAX_DEVICES = 16  # llama_max_devices()
_KV_BYTES = 127  # The room for a key, or a text, in llama_model_kv_override.


def _layers(value: Any) -> int | None:
    if value in ("auto", "-1", -1):
        return None
    try:
        return ALL_LAYERS if value == "all" else max(integer(-INT32_MAX).read(value), ALL_LAYERS)
    except ValueError:
        raise ValueError("a number of layers, auto or all") from None


def _commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _shares(text: str) -> list[str]:
    return re.split("[,/]+", text)


def _rules(text: str) -> list[str]:
    # A comma separates rules only after a buffer's name: a pattern may hold one, as in {1,2}.
    return [rule.strip() for rule in re.findall(r"([^=]*=[^,]*|[^=]+),?", text)] or [""]


def _row(text: str) -> list[str]:
    try:
        return next(csv.reader([text])) or [""]
    except csv.Error:
        raise ValueError("KEY=TYPE:VALUE on one line, or in double quotes") from None


def _name(value: Any) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise ValueError("names with commas between them")
    return value


def _server(value: Any) -> str:
    if not re.fullmatch(r"[\w.-]+:\d{1,5}", str(value)):
        raise ValueError("HOST:PORT")
    return str(value)


def _tensor_rule(value: Any) -> str:
    pattern, equals, buffer = str(value).partition("=")
    if not (equals and buffer):
        raise ValueError("PATTERN=BUFFER, such as exps=CPU")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"a regular expression before the = ({error})") from None
    return str(value)


def kv_override(value: Any) -> tuple[str, bool | int | float | str]:
    readers: dict[str, Callable[[Any], Any]] = {
        "int": integer(-(2**63), 2**63 - 1).read,
        "float": real().read,
        "bool": {"true": True, "false": False}.__getitem__,
        "str": str,
    }
    try:
        if isinstance(value, str):
            key, _, typed = value.partition("=")
            kind, text = typed.split(":", 1)
        else:
            key, given = value
            kind = type(given).__name__
            text = str(given).lower() if kind == "bool" else given
        result = readers[kind](text)
        if not key or max(len(key.encode()), len(str(result).encode())) > _KV_BYTES:
            raise ValueError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(
            f"KEY=TYPE:VALUE, with TYPE int, float, bool or str, up to {_KV_BYTES} bytes a side"
        ) from None
    return key, result


def kv_text(override: tuple[str, Any]) -> str:
    """As `kv_override` reads it."""
    key, value = override
    return (
        f"{key}={type(value).__name__}:{str(value).lower() if isinstance(value, bool) else value}"
    )


def _kv_overrides(value: Any) -> tuple[Any, ...]:
    pairs = value.items() if isinstance(value, Mapping) else value
    return several(kv_override, _row)(pairs)


_TEXTS = "str | Sequence[str]"
LAYERS = Value(_layers, "int | str")
DEVICES = Value(several(_name, _commas, _MAX_DEVICES), _TEXTS)
PER_DEVICE = Value(several(real(0).read, _shares, _MAX_DEVICES), "str | float | Sequence[float]")
SERVERS = Value(several(_server, _commas, _MAX_DEVICES), _TEXTS, list[str])
TENSOR_RULES = Value(several(_tensor_rule, _rules), _TEXTS, list[str])
KV_RULES = Value(_kv_overrides, f"{_TEXTS} | Mapping[str, object]", list[str])

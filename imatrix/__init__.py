"""Importance matrices for quantizing GGUF models."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from imatrix.errors import (
    EngineError,
    FormatError,
    ImatrixError,
    MismatchError,
    ModelError,
    OptionError,
    OutputError,
    TextError,
)

if TYPE_CHECKING:
    pass

# Imported on first use, so that `imatrix --help` and file commands pay only for what they need.
_HOMES: dict[str, str] = {}

__all__ = [
    "EngineError",
    "FormatError",
    "ImatrixError",
    "MismatchError",
    "ModelError",
    "OptionError",
    "OutputError",
    "TextError",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

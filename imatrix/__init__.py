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
    from imatrix.collection.collector import Collector
    from imatrix.collection.run import collect
    from imatrix.formats.imatrices import load, save
    from imatrix.formats.merging import merge
    from imatrix.matrix import Entry, Imatrix

# Imported on first use, so that `imatrix --help` and file commands pay only for what they need.
_HOMES = {
    "Collector": "imatrix.collection.collector",
    "collect": "imatrix.collection.run",
    "Entry": "imatrix.matrix",
    "Imatrix": "imatrix.matrix",
    "load": "imatrix.formats.imatrices",
    "save": "imatrix.formats.imatrices",
    "merge": "imatrix.formats.merging",
}

__all__ = [
    "Collector",
    "EngineError",
    "Entry",
    "FormatError",
    "Imatrix",
    "ImatrixError",
    "MismatchError",
    "ModelError",
    "OptionError",
    "OutputError",
    "TextError",
    "collect",
    "load",
    "merge",
    "save",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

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
    from imatrix.analysis.comparison import compare
    from imatrix.analysis.inspection import inspect
    from imatrix.collection.collector import Collector
    from imatrix.collection.run import collect
    from imatrix.formats.converting import convert
    from imatrix.formats.imatrices import load, save
    from imatrix.formats.merging import merge
    from imatrix.matrix import Entry, Imatrix
    from imatrix.quantizing.checking import check
    from imatrix.quantizing.evaluation import evaluate
    from imatrix.quantizing.mending import fix
    from imatrix.quantizing.run import quantize

# Imported on first use, so that `imatrix --help` and file commands pay only for what they need.
_HOMES = {
    "Collector": "imatrix.collection.collector",
    "collect": "imatrix.collection.run",
    "Entry": "imatrix.matrix",
    "Imatrix": "imatrix.matrix",
    "load": "imatrix.formats.imatrices",
    "save": "imatrix.formats.imatrices",
    "merge": "imatrix.formats.merging",
    "convert": "imatrix.formats.converting",
    "inspect": "imatrix.analysis.inspection",
    "compare": "imatrix.analysis.comparison",
    "check": "imatrix.quantizing.checking",
    "fix": "imatrix.quantizing.mending",
    "quantize": "imatrix.quantizing.run",
    "evaluate": "imatrix.quantizing.evaluation",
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
    "check",
    "collect",
    "compare",
    "convert",
    "evaluate",
    "fix",
    "inspect",
    "load",
    "merge",
    "quantize",
    "save",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

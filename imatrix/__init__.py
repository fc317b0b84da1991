"""Importance matrices for quantizing GGUF models."""

import importlib
import logging

import lazy_loader

# `imatrix --help` and the commands for files then pay only for what they need.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.append("__version__")

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    return _load(name)

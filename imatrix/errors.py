"""Every refusal. A message is short, and names the file, the cause and the remedy."""

import contextlib
from collections.abc import Iterator


class ImatrixError(Exception):
    """The base of every error that this package raises on purpose."""


class OptionError(ImatrixError):
    """An option, or a combination of options, cannot work."""


class FormatError(ImatrixError):
    """An imatrix file or a checkpoint is missing, damaged or something else."""


class MismatchError(ImatrixError):
    """Things that must belong to one model or one run do not."""


class ModelError(ImatrixError):
    """A model is missing, damaged or unfit for the job."""


class TextError(ImatrixError):
    """A text is missing, unreadable or too short."""


class SpellingError(TextError):
    """A text has characters for which the model's vocabulary has no tokens."""

    characters = ""


class OutputError(ImatrixError):
    """An output cannot be written."""


class EngineError(ImatrixError):
    """llama.cpp failed, or the process that ran it died."""


class CrashError(EngineError):
    """A worker's process died. `doing` adds at what."""


class WeightError(ModelError, EngineError):
    """A weight is not finite, or too large for its new type."""


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """Says of a crash in the block what the engine was doing, and on which file."""
    try:
        yield
    except CrashError as crash:
        raise EngineError(f"While {what}, {crash}") from None

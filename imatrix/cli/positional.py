"""The words that follow the model on llama-quantize's command line: [OUT] TYPE [THREADS]."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import typer

from imatrix.ggml_types import FILE_TYPES, TYPE_NAMES


class Positional(NamedTuple):
    output: Path | None
    type: str
    threads: int | None

    @classmethod
    def of(cls, words: Sequence[str]) -> "Positional":
        rest = list(words)
        # A word that stands alone may be a type that only the engine knows.
        has_output = not (_known(rest[0]) or (len(rest) == 1 and rest[0].isidentifier()))
        output = Path(rest.pop(0)) if has_output else None
        if not 1 <= len(rest) <= 2 or not all(re.fullmatch("-?[0-9]{1,9}", n) for n in rest[1:]):
            raise typer.BadParameter(
                f"after the model comes [OUT] TYPE [THREADS], not {' '.join(words)!a}"
            )
        threads = int(rest[1]) if len(rest) == 2 else 0
        return cls(output, _known(rest[0]) or rest[0], threads if threads > 0 else None)

    def default_output(self, model: str) -> Path:
        """Beside the model, as in llama-quantize. For one from the Hub, in the current folder."""
        folder = Path() if model.lower().startswith("hf:") else Path(model).parent
        return folder / f"ggml-model-{self.type.upper()}.gguf"


def _known(word: str) -> str | None:
    """The type's name as llama-quantize prints it: for a number, the shortest."""
    if word.upper() in TYPE_NAMES:
        return word.upper()
    return min((name for name, n in FILE_TYPES.items() if str(n) == word), key=len, default=None)

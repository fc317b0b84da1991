"""What runs in the process of `write_corpus`: a model's vocabulary, without its weights."""

from pathlib import Path
from typing import Any

from imatrix.engine.abi import library
from imatrix.engine.model.loading import Model
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.options.engine import EngineOptions
from imatrix.text.windows import Tokens


class Speller:
    def __init__(self) -> None:
        library.start()

    def open(self, path: Path) -> tuple[dict[str, Any], bool]:
        """Comes first. Gives the vocabulary's facts, and whether the model is an encoder."""
        self._model = Model(path, EngineOptions(), vocab_only=True)
        self._vocabulary = Vocabulary(self._model.pointer)
        return self._vocabulary.facts(), self._model.is_encoder()

    def tokenize(self, text: str, parse_special: bool) -> Tokens:
        return self._vocabulary.tokenize(text, parse_special)

    def spell(self, tokens: Tokens, before: int | None) -> bytes:
        return self._vocabulary.spell(tokens, before)

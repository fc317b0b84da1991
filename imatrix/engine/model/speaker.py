"""In a worker: a model's greedy answer to a prompt."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.context import Tokens
from imatrix.engine.abi.library import llama, metadata
from imatrix.engine.model.loading import Model
from imatrix.engine.model.scoring import predict
from imatrix.engine.model.stages import Stages
from imatrix.engine.model.vocabulary import Vocabulary

_CONTEXT_STEP = 512  # A context grows by so many tokens, so that most prompts can share one.


class Speaker:
    """It must have the model's only context."""

    def __init__(self, model: Model, threads: int) -> None:
        self._model = model
        self._threads = threads
        self._pointer = llama.llama_model_get_vocab(model.pointer)
        self._vocabulary = Vocabulary(model.pointer)
        self._size = 0

    def declared_ends(self) -> list[int]:
        """The tokens at which the header says to stop. llama.cpp knows some more by their names."""
        ends = {int(llama.llama_vocab_eos(self._pointer))}
        for name in ("eot", "eom"):
            declared = metadata(self._model.pointer, f"tokenizer.ggml.{name}_token_id")
            if declared.isdecimal():
                ends.add(int(declared))
        size = llama.llama_vocab_n_tokens(self._pointer)
        return sorted(token for token in ends if 0 <= token < size)

    def spell(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.spell(np.array(tokens, np.int32)).decode(errors="replace")

    def answer(self, prompt: Tokens, limit: int) -> tuple[list[int], bool]:
        """At most `limit` tokens, and whether llama.cpp takes the last as the end of the turn."""
        stages = self._stages_for(len(prompt) + limit)
        tokens = self._likeliest(stages, prompt, len(prompt) - 1)
        while not self._is_end(tokens[-1]) and len(tokens) < limit:
            stages.extend(np.array(tokens[-1:], np.int32), len(prompt) + len(tokens) - 1, 0)
            tokens.append(int(stages.logits(0).argmax()))
        return tokens, self._is_end(tokens[-1])

    def agreement(self, prompt: Tokens, answer: Sequence[int]) -> int:
        """How many of an answer's tokens the model would choose, if given those before them."""
        tokens = np.array([*prompt, *answer[:-1]], np.int32)
        chosen = self._likeliest(self._stages_for(len(tokens)), tokens, len(prompt) - 1)
        return int(np.equal(chosen, answer).sum())

    def _likeliest(self, stages: Stages, tokens: Tokens, first: int) -> list[int]:
        """The token to follow each from `first` on."""
        found: list[int] = []

        def take(logits: NDArray[np.float32]) -> None:
            found.extend(logits.argmax(axis=1).tolist())

        predict(self._model, stages, tokens, range(first, len(tokens)), take)
        return found

    def _is_end(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self._pointer, token))

    def _stages_for(self, tokens: int) -> Stages:
        if tokens > self._size:
            self._model.free_contexts()
            self._size = -(-tokens // _CONTEXT_STEP) * _CONTEXT_STEP
            self._stages = Stages(self._model, self._size, self._threads, {}, scored=True)
        return self._stages

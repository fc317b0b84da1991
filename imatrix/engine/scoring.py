"""A model's predictions for the second half of a chunk, in a worker."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine import library
from imatrix.engine.library import llama
from imatrix.engine.loading import Model
from imatrix.errors import EngineError, ModelError


def vocabulary_digest(model: Model) -> str:
    """Equal for two models only if each token id stands for the same text in both."""
    vocabulary = llama.llama_model_get_vocab(model.pointer)
    count = llama.llama_vocab_n_tokens(vocabulary)
    if llama.llama_vocab_type(vocabulary) == llama.LLAMA_VOCAB_TYPE_NONE:
        raise ModelError(f"{model.path} has no vocabulary, so it cannot be evaluated on text")
    texts = (llama.llama_vocab_get_text(vocabulary, token) for token in range(count))
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


class Predictor:
    """A context of `model`. Several may run side by side, each called from a thread."""

    def __init__(self, model: Model, size: int, threads: int) -> None:
        self._path, pointer = model.path, model.pointer
        self._context: Any = model.new_context(size, threads)
        if llama.llama_model_has_encoder(pointer) or not llama.llama_get_causal_attn(self._context):
            raise ModelError(
                f"{self._path} sees a whole text at once and predicts no next token, "
                "so it has no perplexity or divergence to measure"
            )
        self._shape = (
            size - size // 2,
            llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(pointer)),
        )
        self._batch = llama.llama_batch_init(size, 0, 1)
        self._batch.n_tokens = size
        for position in range(size):
            self._batch.pos[position] = position
            self._batch.n_seq_id[position] = 1
            self._batch.seq_id[position][0] = 0
            self._batch.logits[position] = position >= size // 2

    def predict(
        self, tokens: NDArray[np.int32], threads: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """The logits that llama-perplexity scores, and the tokens that follow them in the text.

        The logits are the engine's own memory, and hold until the next call.
        """
        np.ctypeslib.as_array(self._batch.token, (self._batch.n_tokens,))[:] = tokens
        llama.llama_set_n_threads(self._context, threads, threads)
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        failed = llama.llama_decode(self._context, self._batch)
        logits = None if failed else llama.llama_get_logits(self._context)
        if not logits:
            raise EngineError(f"llama.cpp cannot run {self._path}: {library.last_errors()}")
        return np.ctypeslib.as_array(logits, self._shape)[:-1], tokens[len(tokens) // 2 + 1 :]

    def close(self) -> None:
        llama.llama_batch_free(self._batch)

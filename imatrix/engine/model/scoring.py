"""A model's predictions for the second half of a chunk, in a worker."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.library import llama
from imatrix.engine.model.loading import Model
from imatrix.errors import ModelError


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
        self._context = model.new_context(size, threads)
        causal = model.is_causal()
        if causal and llama.has("llama_get_causal_attn"):  # Some architectures decide it unsaid.
            causal = llama.llama_get_causal_attn(self._context.pointer)
        if not causal:
            raise ModelError(
                f"{model.path} sees a whole text at once and predicts no next token, "
                "so it has no perplexity or divergence to measure"
            )

    def predict(
        self, tokens: NDArray[np.int32], threads: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """The logits that llama-perplexity scores, and the tokens that follow them in the text.

        The logits are the engine's own memory, and hold until the next call.
        """
        half = len(tokens) // 2
        llama.llama_set_n_threads(self._context.pointer, threads, threads)
        self._context.clear()
        self._context.process(tokens, first_output=half)
        return self._context.logits(half, len(tokens) - half - 1), tokens[half + 1 :]

"""Takes one chunk through a model: its encoder, its decoder and its NextN layer, as it has them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.context import Tokens
from imatrix.engine.abi.library import llama
from imatrix.engine.model.loading import Model

_EMBEDDING_POOLS = ("1", "2", "3")  # Mean, first token and last token, as a header has them.


class Stages:
    def __init__(
        self, model: Model, nextn: Model | None, size: int, threads: int, head: bool, callback: Any
    ) -> None:
        """Without `head` the graph leaves the logits out, where the model allows that."""
        self._model = model.pointer
        self._paired = bool(
            llama.llama_model_has_encoder(self._model)
            and llama.llama_model_has_decoder(self._model)
        )
        self.main = int(self._paired)  # The stage that ends in the output head.
        fields: dict[str, Any] = {"cb_eval": callback}
        self.has_logits = bool(self._paired or nextn or (head and not model.is_encoder()))
        if not self.has_logits:
            # Asking for fewer outputs would drop rows from the last layer. A pooled embedding
            # keeps them all, and has no logits nor a buffer for them. Ranking is the pooling
            # that also runs a classifier, should there be one.
            declared = model.setting("pooling_type")
            pooling = (
                int(declared) if declared in _EMBEDDING_POOLS else llama.LLAMA_POOLING_TYPE_RANK
            )
            fields |= {"embeddings": True, "pooling_type": pooling}
        self._context = model.new_context(size, threads, **fields)
        self._nextn = None
        if nextn:
            self._nextn = nextn.new_context(
                size, threads, cb_eval=callback, ctx_type=llama.LLAMA_CONTEXT_TYPE_MTP
            )
            self._context.keep_states()
        self._contexts = [self._context, *filter(None, [self._nextn])]

    def buffer_bytes(self) -> int:
        """Of the contexts' caches and intermediate results."""
        buffers = [context.buffers() for context in self._contexts]
        return sum(each.cache + sum(each.compute.values()) for each in buffers)

    def run(self, tokens: Tokens, between: Callable[[], None] = lambda: None) -> None:
        for context in self._contexts:
            context.clear()
        if self._paired:
            self._context.process(tokens, encode=True)
            between()
            start = llama.llama_model_decoder_start_token(self._model)
            if start < 0:
                start = llama.llama_vocab_bos(llama.llama_model_get_vocab(self._model))
            tokens = np.insert(tokens[:-1], 0, max(start, 0))
        self._context.process(tokens, encode=not llama.llama_model_has_decoder(self._model))
        if self._nextn:
            between()
            self._nextn.process(tokens[1:], trunk=self._context)

    def logits(self, index: int) -> NDArray[np.float32]:
        """A token's logits in the last run: a view that the next run overwrites."""
        return self._context.logits(index, 1).ravel()

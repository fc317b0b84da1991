"""Takes one chunk through a model: its encoder, its decoder and its NextN layer, as it has them."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_int32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine import library
from imatrix.engine.library import function, llama
from imatrix.engine.loading import Model
from imatrix.errors import EngineError

Tokens = NDArray[np.int32]

_EMBEDDING_POOLS = ("1", "2", "3")  # Mean, first token and last token, as a header has them.


def is_encoder(model: Model) -> bool:
    """Whether the model reads a text whole, between the vocabulary's opening and closing tokens."""
    key = f"{model.metadata('general.architecture')}.attention.causal"
    return bool(
        llama.llama_model_has_encoder(model.pointer)
        or (model.metadata(key) == "false" and not llama.llama_model_is_diffusion(model.pointer))
    )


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
        self.has_logits = bool(self._paired or nextn or (head and not is_encoder(model)))
        if not self.has_logits:
            # Asking for fewer outputs would drop rows from the last layer. A pooled embedding
            # keeps them all, and has no logits nor a buffer for them. Ranking is the pooling
            # that also runs a classifier, should there be one.
            declared = model.metadata(f"{model.metadata('general.architecture')}.pooling_type")
            pooling = (
                int(declared) if declared in _EMBEDDING_POOLS else llama.LLAMA_POOLING_TYPE_RANK
            )
            fields |= {"embeddings": True, "pooling_type": pooling}
        self._context = model.new_context(size, threads, **fields)
        self._nextn = nextn and nextn.new_context(
            size, threads, cb_eval=callback, ctx_type=llama.LLAMA_CONTEXT_TYPE_MTP
        )
        if nextn:
            function("llama_set_embeddings_nextn", None, c_void_p, c_bool, c_bool)(
                self._context, True, False
            )

    def run(self, tokens: Tokens, between: Callable[[], None] = lambda: None) -> None:
        for context in filter(None, (self._context, self._nextn)):
            if memory := llama.llama_get_memory(context):  # Encoders and diffusion have none.
                llama.llama_memory_clear(memory, True)
        if self._paired:
            _process(self._context, llama.LLAMA_PROCESS_TYPE_ENCODE, tokens)
            between()
            start = llama.llama_model_decoder_start_token(self._model)
            if start < 0:
                start = llama.llama_vocab_bos(llama.llama_model_get_vocab(self._model))
            tokens = np.insert(tokens[:-1], 0, max(start, 0))
        decodes = llama.llama_model_has_decoder(self._model)
        kind = llama.LLAMA_PROCESS_TYPE_DECODE if decodes else llama.LLAMA_PROCESS_TYPE_ENCODE
        _process(self._context, kind, tokens)
        if self._nextn:
            between()
            # It reads each token beside the trunk's state for the token before.
            state = function("llama_get_embeddings_nextn_ith", c_void_p, c_void_p, c_int32)
            width = llama.llama_model_n_embd_out(self._model)
            floats = ctypes.POINTER(ctypes.c_float)
            states = [
                llama.llama_embd(ctypes.cast(state(self._context, index), floats), 1, width)
                for index in range(len(tokens) - 1)
            ]
            _process(self._nextn, kind, tokens[1:], states)

    def logits(self, index: int) -> NDArray[np.float32]:
        """A token's logits in the last run: a view that the next run overwrites."""
        size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, index), (size,))


def _process(context: Any, kind: int, tokens: Tokens, states: list[Any] | None = None) -> None:
    batch = llama.llama_batch_ext_init(context)
    try:
        for index, token in enumerate(tokens.tolist()):
            position = ctypes.c_int32(index + 1 if states else index)
            llama.llama_batch_ext_add_token(batch, 0, token)
            llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(position))
            llama.llama_batch_ext_set_output_logits(batch, index, True)
            if states:
                llama.llama_batch_ext_set_embd_state(batch, index, states[index])
        if llama.llama_process(context, kind, batch):
            raise EngineError(f"llama.cpp could not run a chunk: {library.last_errors()}")
        llama.llama_synchronize(context)
    finally:
        llama.llama_batch_ext_free(batch)

"""A llama_context: the caches and buffers with which a model computes one sequence."""

import ctypes
from ctypes import c_bool, c_int32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import log
from imatrix.engine.abi.library import function, llama
from imatrix.errors import EngineError

Tokens = NDArray[np.int32]


class Context:
    """`pointer` is null if llama.cpp could not make it."""

    def __init__(self, model: Any, params: Any) -> None:
        self._model = model
        self._log: list[str] = []
        with log.listening(self._log.append):
            self.pointer = llama.llama_init_from_model(model, params)

    def buffers(self) -> log.Buffers:
        return log.buffers("".join(self._log), bool(llama.llama_get_memory(self.pointer)))

    def clear(self) -> None:
        if memory := llama.llama_get_memory(self.pointer):  # Encoders and diffusion have none.
            llama.llama_memory_clear(memory, True)

    def keep_states(self) -> None:
        """Lets this context be the `trunk` of a NextN layer."""
        keep = function("llama_set_embeddings_nextn", None, c_void_p, c_bool, c_bool)
        keep(self.pointer, True, False)

    def process(
        self,
        tokens: Tokens,
        *,
        encode: bool = False,
        first_output: int = 0,
        trunk: "Context | None" = None,
    ) -> None:
        """With a `trunk`, tokens start at position 1, each beside its state for the one before."""
        kind = llama.LLAMA_PROCESS_TYPE_ENCODE if encode else llama.LLAMA_PROCESS_TYPE_DECODE
        batch = llama.llama_batch_ext_init(self.pointer)
        try:
            for index, token in enumerate(tokens.tolist()):
                position = c_int32(index + 1 if trunk else index)
                llama.llama_batch_ext_add_token(batch, 0, token)
                llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(position))
                llama.llama_batch_ext_set_output_logits(batch, index, index >= first_output)
                if trunk:
                    llama.llama_batch_ext_set_embd_state(batch, index, trunk._state(index))
            if llama.llama_process(self.pointer, kind, batch):
                raise EngineError(f"llama.cpp could not run a chunk: {log.last_errors()}")
            llama.llama_synchronize(self.pointer)
        finally:
            llama.llama_batch_ext_free(batch)

    def logits(self, first: int, count: int) -> NDArray[np.float32]:
        """Those of `count` tokens in a row: a view that the next run overwrites."""
        size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        if not (start := llama.llama_get_logits_ith(self.pointer, first)):
            raise EngineError(f"llama.cpp gave no logits: {log.last_errors()}")
        return np.ctypeslib.as_array(start, (count, size))

    def _state(self, index: int) -> Any:
        get = function(
            "llama_get_embeddings_nextn_ith", ctypes.POINTER(ctypes.c_float), c_void_p, c_int32
        )
        width = llama.llama_model_n_embd_out(self._model)
        return llama.llama_embd(get(self.pointer, index), 1, width)

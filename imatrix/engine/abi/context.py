"""A llama_context: the caches and buffers with which a model computes sequences."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int32
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import log, mtmd
from imatrix.engine.abi.library import llama
from imatrix.errors import EngineError
from imatrix.media import Media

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

    def clear(self, values: bool = True) -> None:
        """Forgets the tokens, and zeroes the caches' `values`."""
        if memory := llama.llama_get_memory(self.pointer):  # Encoders and diffusion have none.
            llama.llama_memory_clear(memory, values)

    def keep_states(self) -> None:
        """Lets this context be the `trunk` of a NextN layer."""
        llama.llama_set_embeddings_nextn(self.pointer, True, False)

    def process(
        self,
        tokens: Tokens,
        *,
        encode: bool = False,
        first_output: int = 0,
        most_outputs: int | None = None,
        start: int = 0,
        trunk: "Context | None" = None,
        media: Sequence[Media | None] = (),
    ) -> None:
        """Takes one sequence, or a row of tokens for each of several.

        They begin at the position `start`.
        With a `trunk`, tokens start at position 1, each beside its state for the one before.
        """
        tokens = np.atleast_2d(tokens)
        outputs = range(first_output, tokens.size)[:most_outputs]
        if trunk or any(media) or not llama.has("llama_decode"):
            failed = self._process(tokens, encode, outputs, start, trunk, media)
        else:
            failed = self._process_plain_batch(tokens, encode, outputs, start)
        if failed:
            raise EngineError(f"llama.cpp could not run a chunk: {log.last_errors()}")
        llama.llama_synchronize(self.pointer)

    def logits(self, first: int, count: int) -> NDArray[np.float32]:
        """Those of `count` tokens in a row: a view that the next run overwrites."""
        size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        if not (start := llama.llama_get_logits_ith(self.pointer, first)):
            raise EngineError(f"llama.cpp gave no logits: {log.last_errors()}")
        return np.asarray((c_float * size * count).from_address(start))

    def embedding(self) -> NDArray[np.float32]:
        """The pooled embedding of the first sequence: a view that the next run overwrites."""
        wider = llama.has("llama_model_n_embd_out")  # Some models end in a projection.
        size = (llama.llama_model_n_embd_out if wider else llama.llama_model_n_embd)(self._model)
        if not (start := llama.llama_get_embeddings_seq(self.pointer, 0)):
            raise EngineError(f"llama.cpp gave no embedding: {log.last_errors()}")
        return np.asarray((c_float * size).from_address(start))

    def _process(
        self,
        tokens: Tokens,
        encode: bool,
        outputs: range,
        start: int,
        trunk: "Context | None",
        media: Sequence[Media | None],
    ) -> int:
        kind = llama.LLAMA_PROCESS_TYPE_ENCODE if encode else llama.LLAMA_PROCESS_TYPE_DECODE
        batch = llama.llama_batch_ext_init(self.pointer)
        try:
            for index, token in enumerate(tokens.ravel().tolist()):
                sequence, place = divmod(index, tokens.shape[1])
                if media and (its := media[sequence]):
                    mtmd.add_entry(batch, sequence, its.inputs, start + place)
                else:
                    position = c_int32(place + 1 if trunk else start + place)
                    llama.llama_batch_ext_add_token(batch, sequence, token)
                    llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(position))
                llama.llama_batch_ext_set_output_logits(batch, index, index in outputs)
                if trunk:
                    llama.llama_batch_ext_set_embd_state(batch, index, trunk._state(index))
            return int(llama.llama_process(self.pointer, kind, batch))
        finally:
            llama.llama_batch_ext_free(batch)

    def _process_plain_batch(self, tokens: Tokens, encode: bool, outputs: range, start: int) -> int:
        """llama.cpp has deprecated this way, but it takes one call and not three for each token."""
        sequences, positions = np.indices(tokens.shape, np.int32).reshape(2, -1)
        wanted = np.zeros(tokens.size, np.int8)
        wanted[outputs.start : outputs.stop] = 1
        arrays: dict[str, NDArray[Any]] = {
            "token": np.ascontiguousarray(tokens, np.int32),
            "pos": positions + start,
            "n_seq_id": np.ones(tokens.size, np.int32),
            "seq_id": sequences.ctypes.data + 4 * np.arange(tokens.size, dtype=np.uintp),
            "logits": wanted,
        }
        addresses = {name: array.ctypes.data for name, array in arrays.items()}
        batch = llama.llama_batch(n_tokens=tokens.size, **addresses)
        return int((llama.llama_encode if encode else llama.llama_decode)(self.pointer, batch))

    def _state(self, index: int) -> Any:
        state = llama.llama_get_embeddings_nextn_ith(self.pointer, index)
        return llama.llama_embd(state, 1, llama.llama_model_n_embd_out(self._model))

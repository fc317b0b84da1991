"""A loaded model's tokenizer, and what the text side must know about it."""

import ctypes
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.library import function, llama
from imatrix.errors import EngineError, ModelError

_TEMPLATE_KEYS = {
    "default": b"tokenizer.chat_template",
    "tool_use": b"tokenizer.chat_template.tool_use",
}


class Vocabulary:
    """Valid for as long as the model stays loaded."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._pointer: Any = llama.llama_model_get_vocab(model)
        # Asking such a model to tokenize would abort the process.
        if llama.llama_vocab_type(self._pointer) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError("The model has no vocabulary, so it cannot be run on text.")

    def tokenize(self, text: str, parse_special: bool = False) -> NDArray[np.int32]:
        """The tokens of `text`, without the vocabulary's opening and closing tokens."""
        # JSON can spell half of a surrogate pair, which UTF-8 cannot.
        return self._tokenize(text.encode(errors="replace"), False, parse_special)

    def facts(self) -> dict[str, Any]:
        """Plain values: the keywords of `imatrix.corpus.tokenizer.Tokenizer`."""
        size = llama.llama_vocab_n_tokens(self._pointer)
        named = {
            f"{name}_token": getattr(llama, f"llama_vocab_{name}")(self._pointer)
            for name in ("bos", "eos", "sep", "pad")
        }
        bos = named["bos_token"]
        adds_bos = llama.llama_vocab_get_add_bos(self._pointer) and bos >= 0
        # Which flags count differs between kinds of vocabulary, so see what an empty text gets.
        frame = self._tokenize(b"", True, False).tolist()
        opened = int(len(frame) == 2 or (adds_bos and frame == [bos]))
        templates = {name: self._metadata(key) for name, key in _TEMPLATE_KEYS.items()}
        return {
            "size": size,
            "bos": bos if adds_bos else None,
            "opening": frame[:opened],
            "closing": frame[opened:],
            "markers": self._markers(size),
            "templates": {name: source for name, source in templates.items() if source},
            "token_names": {
                name: self._text(token) if 0 <= token < size else ""
                for name, token in named.items()
            },
        }

    def _tokenize(self, data: bytes, add_special: bool, parse_special: bool) -> NDArray[np.int32]:
        room = len(data) + 8
        for _ in range(2):  # Normalization can lengthen a text; the first call then says how much.
            tokens = np.empty(room, np.int32)
            target: Any = tokens.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
            count = llama.llama_tokenize(
                self._pointer, data, len(data), target, room, add_special, parse_special
            )
            if count >= 0:
                return tokens[:count].copy()
            room = -count
        raise EngineError(f"llama.cpp could not tokenize a text of {len(data):,} bytes.")

    def _markers(self, size: int) -> dict[str, tuple[int, bool, bool]]:
        """The tokens that only `parse_special` finds, and whether each eats blanks beside it."""
        get = function("llama_vocab_get_attr", ctypes.c_int, ctypes.c_void_p, ctypes.c_int32)
        attributes = np.fromiter(map(get, repeat(self._pointer), range(size)), np.int32, size)
        special = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        return {
            text: (
                token,
                bool(attributes[token] & llama.LLAMA_TOKEN_ATTR_LSTRIP),
                bool(attributes[token] & llama.LLAMA_TOKEN_ATTR_RSTRIP),
            )
            for token in np.flatnonzero(attributes & special).tolist()
            if (text := self._text(token))
        }

    def _text(self, token: int) -> str:
        text: bytes = llama.llama_vocab_get_text(self._pointer, token)
        return text.decode(errors="replace")

    def _metadata(self, key: bytes) -> str:
        length = llama.llama_model_meta_val_str(self._model, key, b"", 0)
        if length <= 0:
            return ""
        buffer: Any = ctypes.create_string_buffer(length + 1)
        llama.llama_model_meta_val_str(self._model, key, buffer, length + 1)
        return bytes(buffer.value).decode(errors="replace")

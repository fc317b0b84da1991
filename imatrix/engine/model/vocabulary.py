"""A loaded model's tokenizer, and what the text side must know about it."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.library import llama, metadata, token_piece
from imatrix.errors import EngineError, ModelError, SpellingError
from imatrix.media import EMBEDDED

T = TypeVar("T")

_TEMPLATE_KEYS = {
    "default": "tokenizer.chat_template",
    "tool_use": "tokenizer.chat_template.tool_use",
}
# Many vocabularies split text with std::regex, which recurses for each character of a word.
_STACK_PER_CHARACTER = 2048
_LEAST_STACK = 8 << 20
_MOST_STACK = 255 << 20 if sys.platform == "win32" else 4 << 30
_sizing_stack = threading.Lock()


def _with_stack(size: int, work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        with _sizing_stack:
            before = threading.stack_size(min(size, _MOST_STACK) >> 20 << 20)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(before)
        return result.result()


class Vocabulary:
    """Valid for as long as the model stays loaded."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._pointer: Any = llama.llama_model_get_vocab(model)
        self._pieces: dict[int, bytes] = {}
        # Asking such a model to tokenize would abort the process.
        if llama.llama_vocab_type(self._pointer) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError("The model has no vocabulary, so it cannot be run on text.")

    def tokenize(self, text: str, parse_special: bool = False) -> NDArray[np.int32]:
        """The tokens of `text`, without the vocabulary's opening and closing tokens."""
        return self.tokenize_all([(text, parse_special)])[0]

    def tokenize_all(self, requests: Sequence[tuple[str, bool]]) -> list[NDArray[np.int32]]:
        """As `tokenize`, for each pair of arguments."""
        # JSON can spell half of a surrogate pair, which UTF-8 cannot.
        encoded = [(text.encode(errors="replace"), special) for text, special in requests]
        for data, _ in encoded:
            self._check_spelling(data.decode())
        stack = _LEAST_STACK + _STACK_PER_CHARACTER * max(len(text) for text, _ in requests)
        return _with_stack(
            stack, lambda: [self._tokenize(data, False, special) for data, special in encoded]
        )

    def piece(self, token: int) -> bytes:
        """What a token stands for. A special one is spelled out."""
        if token not in self._pieces:
            self._pieces[token] = token_piece(self._pointer, token)
        return self._pieces[token]

    def spell(self, tokens: NDArray[np.int32], before: int | None = None) -> bytes:
        """The text of `tokens`, which follow the token `before` or else start a text."""
        whole = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        pieces = []
        for token in tokens.tolist():
            if token == EMBEDDED:
                pieces.append(b"" if before == EMBEDDED else b"<__media__>")
                before = token
                continue
            piece = self.piece(token)
            is_first = before is None or before == EMBEDDED
            starts = self._adds_blank and (is_first or self._attributes[before] & whole)
            pieces.append(piece.removeprefix(b" ") if starts else piece)
            before = token
        return b"".join(pieces)

    @functools.cached_property
    def _adds_blank(self) -> bool:
        """Whether a text, and each stretch after a special token, gets a blank before it."""
        spelled = b"".join(map(self.piece, self._tokenize(b"a", False, False).tolist()))
        wordpiece = llama.llama_vocab_type(self._pointer) == llama.LLAMA_VOCAB_TYPE_WPM
        return spelled.startswith(b" ") and not wordpiece  # There, it is all that parts words.

    def facts(self) -> dict[str, Any]:
        """Plain values: the keywords of `imatrix.text.tokenizer.Tokenizer`."""
        size = llama.llama_vocab_n_tokens(self._pointer)
        named = {
            f"{name}_token": getattr(llama, f"llama_vocab_{name}")(self._pointer)
            for name in ("bos", "eos", "sep", "pad")
        }
        bos = named["bos_token"]
        adds_bos = llama.llama_vocab_get_add_bos(self._pointer) and bos >= 0
        # Which flags count differs between kinds of vocabulary, so see what an empty text gets.
        frame = self._tokenize(b"", True, False).tolist()
        opened = 1 if len(frame) == 2 or (adds_bos and frame == [bos]) else 0
        templates = {name: metadata(self._model, key) for name, key in _TEMPLATE_KEYS.items()}
        return {
            "size": size,
            "bos": bos if adds_bos else None,
            "opening": frame[:opened],
            "closing": frame[opened:],
            "markers": self._markers(),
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
            count = llama.llama_tokenize(
                self._pointer, data, len(data), tokens.ctypes.data, room, add_special, parse_special
            )
            if count >= 0:
                return tokens[:count].copy()
            room = -count
        raise EngineError(f"llama.cpp could not tokenize a text of {len(data):,} bytes.")

    @functools.cached_property
    def _attributes(self) -> NDArray[np.int32]:
        size = llama.llama_vocab_n_tokens(self._pointer)
        get = llama.llama_vocab_get_attr
        return np.fromiter(map(get, repeat(self._pointer), range(size)), np.int32, size)

    @functools.cached_property
    def _alphabet(self) -> set[bytes] | None:
        """The tokens of a SentencePiece vocabulary that lacks some of the byte tokens."""
        if llama.llama_vocab_type(self._pointer) != llama.LLAMA_VOCAB_TYPE_SPM:
            return None
        if np.count_nonzero(self._attributes & llama.LLAMA_TOKEN_ATTR_BYTE) >= 256:
            return None
        tokens = range(len(self._attributes))
        return {llama.llama_vocab_get_text(self._pointer, token) for token in tokens}

    def _check_spelling(self, text: str) -> None:
        """llama.cpp aborts on a character that is no token and has a byte that is none either."""
        known = self._alphabet
        if known is None:
            return

        def spelled(character: str) -> bool:
            data = character.replace(" ", "▁").encode()
            return data in known or all({b"<0x%02X>" % b, bytes([b])} & known for b in data)

        if missing := "".join(c for c in dict.fromkeys(text) if not spelled(c)):
            error = SpellingError(
                f"The model's vocabulary cannot spell {missing[0]!r} (U+{ord(missing[0]):04X}), "
                "since it lacks byte tokens; remove such characters from the text."
            )
            error.characters = missing
            raise error

    def _markers(self) -> dict[str, tuple[int, bool, bool]]:
        """The tokens that only `parse_special` finds, and whether each eats blanks beside it."""
        attributes = self._attributes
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

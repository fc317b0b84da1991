"""Documents' tokens -> chunks."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from imatrix.errors import OptionError, TextError
from imatrix.options.text import TextOptions
from imatrix.text.faults import Fault
from imatrix.text.notes import Notes
from imatrix.text.records import Fields
from imatrix.text.rendering import Prepared, Renderer, read_template
from imatrix.text.tokenizer import Tokenizer
from imatrix.text.windows import Tokens


class Cutter:
    """Joins tokens and cuts them into passages, a chunk's text each. The rest waits for more.

    A `framed` chunk, for an encoder, has the vocabulary's opening and closing tokens around it.
    Otherwise each document has them, and BOS overwrites a chunk's first token as in llama-imatrix.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, framed: bool = False) -> None:
        self._tokenizer = tokenizer
        self._framed = framed
        self._opening = np.array(tokenizer.opening, np.int32)
        self._closing = np.array(tokenizer.closing, np.int32)
        frame = len(self._opening) + len(self._closing) if framed else 0
        if size <= frame:
            raise OptionError(f"A chunk of {size} tokens holds no text; raise --ctx-size.")
        #: Tokens of text in a chunk.
        self.room = size - frame
        #: Tokens that no chunk has taken yet.
        self.waiting: Tokens = np.empty(0, np.int32)
        self._end: Tokens = self.waiting  # The last two that were added.
        self._after_file = False

    def chunk(self, passage: Tokens) -> Tokens:
        if self._framed:
            return np.concatenate([self._opening, passage, self._closing])
        chunk = passage.copy()
        if self._tokenizer.bos is not None:
            chunk[0] = self._tokenizer.bos
        return chunk

    def add(self, tokens: Tokens) -> Iterator[Tokens]:
        """Adds them at once. Gives the passages that are then whole."""
        self.waiting = np.concatenate([self.waiting, tokens])
        self._end = np.concatenate([self._end, tokens[-2:]])[-2:]
        return self._passages()

    def add_document(self, document: Prepared, parts: Iterable[Tokens]) -> Iterator[Tokens]:
        """With the opening and closing tokens, unless a template has written them itself."""
        last, templated, enclosed = None, document.templated, not self._framed
        for tokens in filter(len, parts):
            if last is None:
                is_file = not isinstance(document.text, str)
                if not (enclosed and len(self._opening) + len(self._closing)):
                    yield from self._separate(tokens[0], is_file)
                elif not (templated and tokens[0] in self._opening):
                    yield from self.add(self._opening)
                self._after_file = is_file
            yield from self.add(tokens)
            last = tokens[-1]
        if last is not None and enclosed and not (templated and last in self._closing):
            yield from self.add(self._closing)

    def add_rest(self, other: "Cutter") -> Iterator[Tokens]:
        """Adds what waits in another cutter, which mostly starts inside a document."""
        if len(other.waiting) and len(self.waiting):
            yield from self._separate(other.waiting[0], other._after_file)
        yield from self.add(other.waiting)

    def _separate(self, following: int, is_file: bool) -> Iterator[Tokens]:
        """A special token on either side is separator enough. Plain text files get none."""
        if len(self._end) and not (is_file and self._after_file):
            special = self._tokenizer.special
            if special.isdisjoint([*self._end.tolist(), int(following)]):
                yield from self.add(self._separator)

    @cached_property
    def _separator(self) -> Tokens:
        tokenizer = self._tokenizer
        end = tokenizer.markers.get(tokenizer.token_names.get("eos_token", ""))
        tokens = list(tokenizer.closing or (end[:1] if end else ()))
        return np.array(tokens, np.int32) if tokens else tokenizer.tokenize("\n\n", False)

    def _passages(self) -> Iterator[Tokens]:
        while len(self.waiting) >= self.room:
            passage, self.waiting = self.waiting[: self.room], self.waiting[self.room :]
            yield passage


class Feed(Cutter):
    """Cuts chunks from what a program adds, a document or some token ids at a time."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        size: int,
        framed: bool = False,
        options: TextOptions | None = None,
    ) -> None:
        super().__init__(tokenizer, size, framed)
        options, name = options or TextOptions(), "the added records"
        template = options.chat_template_file and read_template(options.chat_template_file)
        self._renderer, self._notes = Renderer(name, tokenizer, options, template), Notes(name)

    def add_text(self, text: Any) -> Iterator[Tokens]:
        """Adds a string, a list of messages or a record. If it cannot be used, that is an error."""
        documents = Fields(TextOptions(), self._notes).documents([("The text", text)])
        prepared = []
        for document in map(self._renderer.prepare, documents):
            if isinstance(document, Fault):
                raise TextError(str(document))
            prepared.append(document)
        self._notes.tell_fields()
        passages = (p for d in prepared for p in self.add_document(d, self._renderer.tokens(d)))
        return map(self.chunk, passages)

    def add_tokens(self, ids: Iterable[int]) -> Iterator[Tokens]:
        """Adds token ids as they are. If any is invalid, none is added."""
        return map(self.chunk, self.add(_valid_tokens(ids, self._tokenizer.size)))


def _valid_tokens(ids: Any, size: int) -> Tokens:
    refusal = TextError("Token ids must be one flat sequence of integers; for text, use add_text.")
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise refusal
    try:
        tokens = np.asarray(ids if hasattr(ids, "__array__") else list(ids))
    except (ValueError, TypeError):
        raise refusal from None
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise refusal
    if len(outside := np.flatnonzero((tokens < 0) | (tokens >= size))):
        raise TextError(
            f"Token id {tokens[outside[0]]} at index {outside[0]} is outside the vocabulary "
            f"(0 to {size - 1}); use this model's own tokenizer."
        )
    return tokens.astype(np.int32)

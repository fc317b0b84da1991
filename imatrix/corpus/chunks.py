"""Sources -> chunks of tokens."""

import hashlib
import itertools
import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from imatrix.corpus import sources
from imatrix.corpus.conversations import Conversation
from imatrix.corpus.notes import Notes
from imatrix.corpus.records import Document, Fields
from imatrix.corpus.streams import find_encoding
from imatrix.corpus.tokenizer import Tokenizer
from imatrix.corpus.windows import Tokens
from imatrix.errors import OptionError, SpellingError, TextError, doing
from imatrix.options.text import TextOptions

if TYPE_CHECKING:
    from imatrix.corpus.chat import Chat

log = logging.getLogger(__name__)


class Cutter:
    """Joins tokens and cuts them into chunks. What does not fill a chunk waits for more.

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
        self._notes = Notes("the added records")

    def add_text(self, text: Any, parse_special: bool = False) -> Iterator[Tokens]:
        """Add one document: a string, a list of messages or a record."""
        documents = list(Fields((), self._notes).documents([("The text", text)]))
        self._notes.tell_fields()
        return self.add_documents(documents, parse_special)

    def add_tokens(self, ids: Iterable[int]) -> Iterator[Tokens]:
        """Add token ids as they are. If any is invalid, none is added."""
        return self._cut(_valid_tokens(ids, self._tokenizer.size))

    def add_documents(
        self, documents: Iterable[Document], parse_special: bool, lenient: bool = False
    ) -> Iterator[Tokens]:
        for document in documents:
            if isinstance(document, Conversation):
                parts = _chat(self._tokenizer).tokens(document, parse_special, lenient)
            else:
                parts = self._tokenizer.stream(document, parse_special)
            for tokens in self._enclosed(parts, isinstance(document, Conversation)):
                yield from self._cut(tokens)

    def _enclosed(self, parts: Iterable[Tokens], templated: bool) -> Iterator[Tokens]:
        """With the opening and closing tokens, unless a template has written them itself."""
        last = None
        for tokens in filter(len, parts):
            if last is None and not self._framed and not (templated and tokens[0] in self._opening):
                yield self._opening
            yield tokens
            last = tokens[-1]
        if last is not None and not self._framed and not (templated and last in self._closing):
            yield self._closing

    def _cut(self, tokens: Tokens) -> Iterator[Tokens]:
        self.waiting = np.concatenate([self.waiting, tokens])
        return self._whole_chunks()

    def _whole_chunks(self) -> Iterator[Tokens]:
        while len(self.waiting) >= self.room:
            chunk, self.waiting = self.waiting[: self.room].copy(), self.waiting[self.room :]
            if self._framed:
                chunk = np.concatenate([self._opening, chunk, self._closing])
            elif self._tokenizer.bos is not None:
                chunk[0] = self._tokenizer.bos
            yield chunk


class Corpus:
    """Calibration text: `files` and `texts`, or with neither the built-in corpus.

    The start of each file is checked at once. The rest is read as chunks are taken.
    """

    def __init__(
        self,
        files: Sequence[str | os.PathLike[str]] = (),
        texts: Iterable[Any] | None = None,
        options: TextOptions | None = None,
    ) -> None:
        self.options = options or TextOptions()
        find_encoding(self.options.encoding)
        self._sources = sources.from_names(files, self.options)
        if texts is not None:
            self._sources.append(sources.from_texts(texts, self.options))
        self._sources = self._sources or [sources.built_in()]
        #: Dataset names, one for each source.
        self.names = [source.name for source in self._sources]
        #: The files that will be read.
        self.paths = [path for source in self._sources for path in source.paths]
        #: The place in `names` of the source that gave the latest chunk.
        self.source_index = 0
        self._cutting: tuple[Tokenizer, int] | None = None
        self._given = 0
        self._ended = False
        self._digest: str | None = None

    def records(self) -> list[Any]:
        return [{"name": name, "content": []} for name in self.names]

    def content_digest(self) -> str:
        """Tells pipes and `texts` apart by their first million characters; "" if there are none."""
        if self._digest is None:
            openings = [list(source.opening()) for source in self._sources if source.opening]
            digest = hashlib.sha256(json.dumps(openings).encode())
            self._digest = digest.hexdigest()[:32] if openings else ""
        return self._digest

    def chunks(self, tokenizer: Tokenizer, size: int, *, framed: bool = False) -> Iterator[Tokens]:
        """Chunks of `size` tokens, from each source in turn. Each call starts from the top."""
        if self.names == [sources.BUILT_IN]:
            tokenizer = tokenizer.forgiving()
        self._cutting = tokenizer, Cutter(tokenizer, size, framed).room
        self._given, self._ended = 0, False
        short: list[tuple[int, str]] = []
        for chunk in _in_turns(self._cut(s, tokenizer, size, framed, short) for s in self._sources):
            self._given += 1
            if short and self._given + len(short) >= len(self._sources):  # All have had a turn.
                log.warning("%s", _shortfall(short, size, len(self._sources)))
                short.clear()
            yield chunk
        self._ended = True
        if not self._given:
            raise TextError(_shortfall(short, size, len(self._sources)))
        if short:
            log.warning("%s", _shortfall(short, size, len(self._sources)))

    def estimate_chunks(self) -> int | None:
        """About how many chunks there are in all; None if that cannot be told, or not yet."""
        if self._ended:
            return self._given
        sizes = [source.characters for source in self._sources]
        if self._cutting is None or None in sizes:
            return None
        tokenizer, room = self._cutting
        if (rate := tokenizer.tokens_per_character) is None:
            return None
        return max(self._given, sum(int((size or 0) * rate / room) for size in sizes))

    def _cut(
        self,
        source: sources.Source,
        tokenizer: Tokenizer,
        size: int,
        framed: bool,
        short: list[tuple[int, str]],
    ) -> Iterator[Tokens]:
        """One source's chunks. If there is none, its tokens and name are added to `short`."""
        cutters = [Cutter(tokenizer, size, framed) for _ in source.lanes]
        lanes = _in_turns(
            cutter.add_documents(lane(), self.options.parse_special, source.lenient)
            for cutter, lane in zip(cutters, source.lanes, strict=True)
        )
        # A folder is one source, and so drops one remainder, however many lanes it has.
        rests = (chunk for other in cutters[1:] for chunk in cutters[0].add_tokens(other.waiting))
        chunk = None
        try:
            with doing(f"tokenizing {source.name}"):
                for chunk in itertools.chain(lanes, rests):
                    source.tell_fields()
                    self.source_index = self._sources.index(source)
                    yield chunk
        except SpellingError as error:
            raise TextError(f"{source.name}: {error}") from None
        source.tell_fields()
        if chunk is None:
            short.append((len(cutters[0].waiting), source.name))


def _shortfall(short: list[tuple[int, str]], size: int, sources: int) -> str:
    tokens, name = max(short)
    others = f", as have {len(short) - 1} more of the sources" if len(short) > 1 else ""
    remedy = "put short files in a folder, whose files are joined"
    return (
        f"{name} has too few tokens ({tokens}) for one chunk of {size}{others}; "
        f"{remedy if sources > 1 else 'give more text'}, or lower --ctx-size."
    )


def _in_turns(iterators: Iterable[Iterator[Tokens]]) -> Iterator[Tokens]:
    queue = deque(iterators)
    while queue:
        iterator = queue.popleft()
        if (chunk := next(iterator, None)) is not None:
            yield chunk
            queue.append(iterator)


@lru_cache(maxsize=1)
def _chat(tokenizer: Tokenizer) -> "Chat":
    from imatrix.corpus.chat import Chat  # Plain text need not wait for jinja2 to load.

    return Chat(tokenizer)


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

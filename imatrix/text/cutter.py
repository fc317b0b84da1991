"""Documents to tokens, with a count of all that is skipped or changed, and tokens to chunks."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from imatrix.errors import OptionError, TextError
from imatrix.media import Media, Referent
from imatrix.options.text import TextOptions
from imatrix.text.chat.conversations import Conversation, Reasoning, Rendered
from imatrix.text.clips import MARKER
from imatrix.text.faults import MediaError, Notices, RecordError
from imatrix.text.readers.files import read_template
from imatrix.text.readers.records import Document, RecordReader
from imatrix.text.tokenizer import Request, Tokenizer, Tokens

if TYPE_CHECKING:
    from imatrix.text.chat.template import ChatTemplate

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20  # A cause may quote a record, and then each is new.


@dataclass
class SourceReport:
    """What was read of one source. The three tables count records, by what befell them."""

    name: str
    documents: int = 0
    tokens: int = 0
    skipped: int = 0
    skipped_because: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    """The pieces of usable records that do not reach the model."""
    changed: dict[str, int] = field(default_factory=dict)
    """What was put in another way, to suit the chat template."""

    def losses(self) -> list[str]:
        """A phrase for each kind of skipped record and dropped piece."""
        found = [f"{count} skipped ({why})" for why, count in self.skipped_because.items()]
        return found + [f"{count} without {what}" for what, count in self.dropped.items()]


class Renderer:
    """Serves one source. If `lenient`, what the template cannot take is used as plain text."""

    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        options: TextOptions,
        template: str | None = None,
        lenient: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._parse_special = options.parse_special
        self._templates = {"default": template} if template else tokenizer.templates
        self._lenient = lenient
        self._skips_media = options.max_faulty is not None
        self.report = SourceReport(name)

    def prepare(self, document: Document) -> Rendered | RecordError:
        """Counts nothing yet, since the document may only be read ahead."""
        if isinstance(document, RecordError):
            return document
        if not isinstance(document, Conversation):
            return Rendered(document)
        rendered = self._rendered(document)
        if isinstance(rendered, RecordError) or not document.clips:
            return rendered
        project = self._tokenizer.project
        assert project and isinstance(rendered.text, str)
        clips = [document.clips[int(number)] for number in MARKER.findall(rendered.text)]
        try:
            return rendered._replace(projections=[project(c, n) for n, c in enumerate(clips)])
        except MediaError as error:
            return error.with_traceback(None)

    def _rendered(self, document: Conversation) -> Rendered | RecordError:
        if document.assembled and not self._templates:
            change = "is missing, so the columns are written as a script"
            return Rendered(document.plain(), place=document.place, changes=(change,))
        try:
            return self._template.render(self._guarded(document), reword=not self._lenient)
        except (TextError, RecursionError) as error:
            if self._lenient:
                return Rendered(document.plain())
            if isinstance(error, RecursionError):
                return RecordError(document.place, "is nested too deeply", "remove it")
            if isinstance(error, RecordError):
                return error.with_traceback(None)
            raise TextError(f"{document.place}: {error}.") from None

    def skip(self, fault: RecordError) -> None:
        if isinstance(fault, MediaError) and not self._skips_media:
            raise fault.refusal()
        self.report.skipped += 1
        self._count(self.report.skipped_because, fault.cause, f"Skipping a record: {fault}")

    def requests(self, document: Rendered | RecordError) -> list[Request]:
        """What `tokens` is likely to ask of the tokenizer."""
        if isinstance(document, RecordError) or not isinstance(document.text, str):
            return []
        if document.projections:
            return []
        if not document.templated:
            return [(document.text, self._parse_special)]
        text = self._template.shortened(document.text, document.preamble)
        return [each for each in self._tokenizer.stretches(text) if not isinstance(each, int)]

    def tokens(
        self, document: Rendered, known: Mapping[Request, Tokens] | None = None
    ) -> Iterator[Tokens]:
        report = self.report
        text = document.text
        if text != "":
            report.documents += 1
        if loss := document.loss:
            self._count(report.dropped, "a part that is not text", f"Leaving out a part: {loss}")
        for what in document.dropped:
            self._count(report.dropped, what, f"{document.place}: the chat template drops {what}.")
        for change in document.changes:
            change = f"the chat template {change}"
            self._count(report.changed, change, f"{document.place}: {change}.")
        if not isinstance(text, str):
            return self._tokenizer.stream(text, self._parse_special)
        if document.templated:
            text = self._template.rationed(text, document.preamble)
        if text != document.text:
            self._count(report.changed, "the chat template's long system prompt is left out", "")
        return self._around_clips(text, document, known)

    def _around_clips(
        self, text: str, document: Rendered, known: Mapping[Request, Tokens] | None
    ) -> Iterator[Tokens]:
        """As in llama.cpp, the words on each side of an image or a sound go alone."""
        stretches = MARKER.split(text)[::2] if document.projections else [text]
        for words, projection in itertools.zip_longest(stretches, document.projections):
            if document.templated:
                yield from self._tokenizer.stream_guarded(words, known)
            else:
                yield from self._tokenizer.stream(words, self._parse_special, known)
            if projection:
                yield projection.placeholders

    @cached_property
    def _template(self) -> "ChatTemplate":
        from imatrix.text.chat.template import ChatTemplate  # Plain text need not wait for jinja2.

        return ChatTemplate(self._templates, self._tokenizer.token_names)

    def _guarded(self, value: Any) -> Any:
        """A copy whose markers stay text, unless --parse-special says otherwise."""
        if self._parse_special:
            return value
        if isinstance(value, str):
            return self._tokenizer.guard(value)
        if isinstance(value, Conversation):
            messages, tools = self._guarded([value.messages, value.tools])
            return replace(value, messages=messages, tools=tools)
        if isinstance(value, Reasoning):  # Its tags are markers, as if the template wrote them.
            return value._replace(text=self._guarded(value.text))
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item) for item in value]
        return value

    def _count(self, table: dict[str, int], key: str, warning: str) -> None:
        table[key] = table.get(key, 0) + 1
        if table[key] == 1 and len(table) <= _MOST_WARNINGS and warning and not self._lenient:
            log.warning("%s", warning)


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
        self._referents = deque[Referent]()  # Of the placeholders that no chunk has taken yet.

    def chunk(self, passage: Tokens) -> Tokens:
        if self._framed:
            return np.concatenate([self._opening, passage, self._closing])
        chunk = passage.copy()
        if self._tokenizer.bos is not None:
            chunk[0] = self._tokenizer.bos
        elif chunk[0] < 0:  # A batch without any token would take another way through the graph.
            chunk[0] = self._separator[0]
        return chunk

    def referents(self, passage: Tokens) -> list[Referent]:
        """Takes those of its placeholders. Ask once for each passage, in their order."""
        count = np.count_nonzero(passage < 0) if self._referents else 0
        return [self._referents.popleft() for _ in range(count)]

    def discard(self) -> None:
        """Drops all that waits."""
        self.waiting = self.waiting[:0]
        self._referents.clear()

    def add(self, tokens: Tokens) -> Iterator[Tokens]:
        """Adds them at once. Gives the passages that are then whole."""
        self.waiting = np.concatenate([self.waiting, tokens])
        self._end = np.concatenate([self._end, tokens[-2:]])[-2:]
        return self._passages()

    def add_document(self, document: Rendered, parts: Iterable[Tokens]) -> Iterator[Tokens]:
        """With the opening and closing tokens, unless a template has written them itself."""
        last = None
        templated = document.templated
        enclosed = not self._framed
        for projection in document.projections:
            self._referents.extend((projection, n) for n in range(len(projection.placeholders)))
        for tokens in filter(len, parts):
            if last is None:
                is_file = not isinstance(document.text, str)
                if not (enclosed and (len(self._opening) or len(self._closing))):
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
        self._referents += other.referents(other.waiting)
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
        if tokenizer.closing:
            return self._closing
        return np.array([end[0]], np.int32) if end else tokenizer.tokenize("\n\n", False)

    def _passages(self) -> Iterator[Tokens]:
        while len(self.waiting) >= self.room:
            passage = self.waiting[: self.room]
            self.waiting = self.waiting[self.room :]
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
        options = options or TextOptions()
        template = read_template(options.chat_template_file)
        self._renderer = Renderer("the added records", tokenizer, options, template)
        self._notices = Notices("the added records")
        self._options = TextOptions(mmproj=options.mmproj)
        #: Of the latest chunk.
        self.media: Media | None = None

    def add_text(self, text: Any) -> Iterator[Tokens]:
        """Adds a string, a list of messages or a record. If it cannot be used, that is an error."""
        documents = RecordReader(self._options, self._notices).documents([("The text", text)])
        prepared = []
        for document in map(self._renderer.prepare, documents):
            if isinstance(document, RecordError):
                raise document
            prepared.append(document)
        self._notices.tell_fields()
        passages = (p for d in prepared for p in self.add_document(d, self._renderer.tokens(d)))
        return map(self._chunk_with_media, passages)

    def add_tokens(self, ids: Iterable[int]) -> Iterator[Tokens]:
        """Adds token ids as they are. If any is invalid, none is added."""
        return map(self._chunk_with_media, self.add(_valid_tokens(ids, self._tokenizer.size)))

    def _chunk_with_media(self, passage: Tokens) -> Tokens:
        chunk = self.chunk(passage)
        self.media = Media.of(chunk, self.referents(passage))
        return chunk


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
    outside = np.flatnonzero((tokens < 0) | (tokens >= size))
    if len(outside):
        raise TextError(
            f"Token id {tokens[outside[0]]} at index {outside[0]} is outside the vocabulary "
            f"(0 to {size - 1}); use this model's own tokenizer."
        )
    return tokens.astype(np.int32)

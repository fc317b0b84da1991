"""The chunks of tokens that some sources give, in turns."""

import hashlib
import heapq
import itertools
import json
import logging
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from imatrix.errors import OptionError, SpellingError, TextError, doing
from imatrix.formats.provenance import SourceRecord
from imatrix.media import Media, Referent
from imatrix.options.text import TextOptions
from imatrix.text.chat.conversations import Conversation, Rendered
from imatrix.text.clips import read_projector
from imatrix.text.cutter import Cutter, Renderer, SourceReport
from imatrix.text.faults import FaultCount, RecordError
from imatrix.text.readers.records import Document, Lookahead
from imatrix.text.readers.streams import find_encoding
from imatrix.text.sources import Source, built_in, from_names, from_texts
from imatrix.text.tokenizer import Tokenizer, Tokens, pieces

log = logging.getLogger(__name__)

T = TypeVar("T")
_Lane = Iterator[Rendered | RecordError]

#: Counts the changes to the tokens that a text gives.
EDITION = 2
# So many of a source's conversations go through the template before the run, or fewer large ones.
_VETTED_RECORDS = 128
_VETTED_CHARACTERS = 1 << 20
_CLIP_CHARACTERS = 1 << 15  # For which an image or a sound counts, since it is held in memory.
_BATCH_RECORDS = 256
_BATCH_CHARACTERS = 1 << 14
_SHUFFLED_CHARACTERS = 1 << 24
_LEAST = 800  # Characters for which even a tiny document counts, so that at most 20,000 are held.
_EXCERPT = 4096  # A long text is shuffled in excerpts of at least so many characters.
_GAPS = ("\n\n", "\n", " ")  # Where one ends, in order of preference.


class ChunkText(NamedTuple):
    """The text of one chunk. Those of a lane follow each other in the source."""

    lane: int
    tokens: Tokens
    referents: Sequence[Referent] = ()


class Corpus:
    """Calibration text: `files` and `texts`, or with neither the built-in corpus.

    The start of each file is checked at once. The rest is read as chunks are taken.
    """

    def __init__(
        self,
        files: Sequence[str | os.PathLike[str]] = (),
        texts: Iterable[Any] | None = None,
        options: TextOptions | None = None,
        *,
        reread: bool = False,
    ) -> None:
        """Only text that will be `reread` is kept in memory as an iterator gives it."""
        self.options = options or TextOptions()
        find_encoding(self.options.encoding)
        self._projector = read_projector(self.options.mmproj)
        self._sources = from_names(files, self.options)
        if texts is not None:
            self._sources.append(from_texts(texts, self.options, reread))
        self._built_in = not self._sources
        if self._built_in and self._projector:
            raise OptionError(
                "The built-in corpus has no images or sound for --mmproj; give -f some records "
                "that have, or leave it out."
            )
        self._sources = self._sources or [built_in(self.options)]
        #: One for each source, fit to be published.
        self.names = [source.public_name for source in self._sources]
        templates = dict.fromkeys(source.options.chat_template_file for source in self._sources)
        #: The files that will be read, with the chat templates.
        self.paths = [Path(name) for name in templates if name]
        self.paths += [path for source in self._sources for path in source.paths]
        self.paths += self._projector.paths if self._projector else ()
        #: Of each source, as far as it has been read.
        self.reports: list[SourceReport] = []
        #: The place in `names` of the source that gave the latest chunk.
        self.source_index = 0
        #: The images and sound of that chunk.
        self.media: Media | None = None
        self._has_media = False
        weights = [source.options.weight for source in self._sources]
        self._weights = [weight or 1.0 for weight in weights] if any(weights) else None
        self._cutting: tuple[Tokenizer, int] | None = None
        self._origins: list[int] = []  # The source of each chunk so far.
        self._ended = self._told = False
        self._digest: str | None = None

    def particulars(self) -> list[Any]:
        """What sets its sources apart besides their files: own options, Hub commits and media.

        A private dataset's address is among them, so only their digest may be published.
        """
        shared = self.options.affecting_results()
        found: list[Any] = []
        for source in self._sources:
            own = source.options.affecting_results()
            commit = f"{source.name} {source.commit}" if source.commit else ""
            found.append([commit, own if own != shared else False])
        if self._projector:
            found.append([self._projector.fingerprint, *(s.clip_digests for s in self._sources)])
        return found if any(map(any, found)) else []

    def records(self, chunks: Iterable[int] | None = None) -> list[SourceRecord]:
        """Names and contents of all sources, or of those that gave the chunks of these numbers."""
        used = range(len(self._sources)) if chunks is None else {self._origins[n] for n in chunks}
        return [self._sources[index].record for index in sorted(used)]

    def content_digest(self) -> str:
        """Tells pipes and `texts` apart by their first million characters; "" if there are none."""
        if self._digest is None:
            openings = [source.opening_text() for source in self._sources if source.opening]
            digest = hashlib.sha256(json.dumps(openings).encode())
            self._digest = digest.hexdigest()[:32] if openings else ""
        return self._digest

    def chunks(self, tokenizer: Tokenizer, size: int, *, framed: bool = False) -> Iterator[Tokens]:
        """Chunks of `size` tokens, from each source in turn. Each call starts from the top."""
        cutter = Cutter(tokenizer, size, framed)
        for _, passage in self.passages(tokenizer, size, framed):
            chunk = cutter.chunk(passage.tokens)
            self.media = Media.of(chunk, passage.referents)
            yield chunk
        self.tell_losses()

    def passages(
        self, tokenizer: Tokenizer, size: int, framed: bool, whole: bool = False
    ) -> Iterator[tuple[int, ChunkText]]:
        """The text of each chunk, with its source's index. `whole` adds what fills no chunk."""
        tokenizer = tokenizer.forgiving() if self._built_in else tokenizer
        self._cutting = tokenizer, Cutter(tokenizer, size, framed).room
        self._origins = []
        self._ended = self._told = False
        passes = [_SourcePass(source, tokenizer, size, framed) for source in self._sources]
        self.reports = [each.report for each in passes]
        unheard = list(passes)
        for index, passage in in_turns([each.passages(whole) for each in passes], self._weights):
            self._origins.append(index)
            self.source_index = index
            self._has_media |= bool(passage.referents)
            while unheard and (unheard[-1].ended or unheard[-1].report.tokens):
                unheard.pop()
                if not unheard and (short := _shortfall(passes, size)):  # All have had a turn.
                    log.warning("%s", short)
            yield index, passage
        self._ended = True
        if not self._origins:
            losses = "".join(f" Records: {r.losses()[0]}." for r in self.reports if r.losses())
            raise TextError(_shortfall(passes, size) + losses)
        if unheard and (short := _shortfall(passes, size)):
            log.warning("%s", short)
        if not all(each.ended for each in passes):
            first = next(each.report.name for each in passes if each.ended and each.report.tokens)
            log.info("The text ends with %s, since more would upset the weights.", first)

    def tell_losses(self) -> None:
        """Says once how many records have been skipped, or have lost a piece."""
        if self._told or self._built_in:
            return
        self._told = True
        if self._projector and not self._has_media:
            log.warning("--mmproj changed nothing, since no chunk has an image or a sound.")
        for report in self.reports:
            if losses := "; ".join(report.losses()[:5]):
                total = report.documents + report.skipped
                log.warning("Of %d records read from %s: %s.", total, report.name, losses)

    def estimate_chunks(self) -> int | None:
        """About how many chunks there are in all; None if that cannot be told, or not yet."""
        if self._ended:
            return len(self._origins)
        sizes = [source.characters for source in self._sources]
        if self._cutting is None or None in sizes:
            return None
        tokenizer, room = self._cutting
        rate = tokenizer.tokens_per_character
        if rate is None:
            return None
        counts = [int((size or 0) * rate / room) for size in sizes]
        total = sum(counts)
        if weights := self._weights:
            rounds = (
                count / weight for count, weight in zip(counts, weights, strict=True) if count
            )
            total = min(total, int(min(rounds, default=0) * sum(weights)))
        return max(len(self._origins), total)


class _SourcePass:
    """One pass over one source, from its first records to its last chunk."""

    def __init__(self, source: Source, tokenizer: Tokenizer, size: int, framed: bool) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._size = size
        options = source.options
        self._renderer = Renderer(source.name, tokenizer, options, source.template, source.lenient)
        self.report = self._renderer.report
        self.cutters = [Cutter(tokenizer, size, framed) for _ in source.lanes]
        self.ended = False
        lanes = [lane() for lane in source.lanes]
        if options.shuffle is not None:
            room = _SHUFFLED_CHARACTERS // len(lanes)
            lanes = [shuffled(lane, options.shuffle, room) for lane in lanes]
        self._lanes: list[_Lane] = [map(self._renderer.prepare, lane) for lane in lanes]
        if not source.lenient:
            faults = FaultCount()
            self._lanes = [self._vetted(lane, faults) for lane in self._lanes]
            faults.require_few(options.max_faulty)

    def passages(self, whole: bool = False) -> Iterator[ChunkText]:
        """For the `whole` text, each lane ends with what is left of it."""
        source = self._source
        lanes = [self._cut(*pair, whole) for pair in zip(self.cutters, self._lanes, strict=True)]
        passages = in_turns(lanes)
        if not whole:  # A folder is one source, and so drops one remainder, whatever its lanes.
            first, *others = self.cutters
            rests = ((0, tokens) for other in others for tokens in first.add_rest(other))
            passages = itertools.chain(passages, rests)
        try:
            with doing(f"tokenizing {source.name}"):
                for lane, tokens in passages:
                    source.notices.tell_fields()
                    self.report.tokens += len(tokens)
                    yield ChunkText(lane, tokens, self.cutters[lane].referents(tokens))
        except SpellingError as error:
            raise TextError(f"{source.name}: {error}") from None
        source.notices.tell_fields()
        self.ended = True

    def _vetted(self, lane: _Lane, faults: FaultCount) -> _Lane:
        """Reads ahead for `faults`, unless the lane starts with text that needs no template."""
        least = _VETTED_CHARACTERS // _VETTED_RECORDS
        room = max(_VETTED_CHARACTERS // len(self.cutters), 4 * least)
        numbers = itertools.count()

        def size(item: Rendered | RecordError) -> int:
            first = next(numbers) == 0
            if isinstance(item, RecordError):
                return 0
            if isinstance(item.text, str) and (item.templated or not first):
                return len(item.text) + _CLIP_CHARACTERS * len(item.projections)
            return room

        ahead = Lookahead(map(faults.counted, lane), size, room, least)
        return itertools.chain(ahead, lane)

    def _advise(self, document: Rendered) -> None:
        length = sum(len(projection.placeholders) for projection in document.projections)
        if length >= self._size:
            self._source.notices.warn(
                "A chunk holds only a part of a record's images or sound.",
                f"{document.place} has {length:,} tokens of them; raise --ctx-size.",
            )

    def _cut(self, cutter: Cutter, lane: _Lane, whole: bool) -> Iterator[Tokens]:
        renderer = self._renderer
        for batch in _in_batches(lane):
            requests = (each for document in batch.items for each in renderer.requests(document))
            known = self._tokenizer.ahead(requests)
            for document in batch:
                if isinstance(document, RecordError):
                    renderer.skip(document)
                else:
                    self._advise(document)
                    yield from cutter.add_document(document, renderer.tokens(document, known))
        if whole and len(cutter.waiting):
            yield cutter.waiting


def _in_batches(lane: _Lane) -> Iterator[Lookahead[Rendered | RecordError]]:
    """Short documents are tokenized together. A whole file, or an image, ends its batch.

    Batches begin small, so that a short run takes little more of an iterator than it needs.
    """

    def size(item: Rendered | RecordError) -> int:
        if isinstance(item, RecordError):
            return 0
        if item.projections or not isinstance(item.text, str):
            return _BATCH_CHARACTERS
        return len(item.text)

    least = _BATCH_CHARACTERS // _BATCH_RECORDS
    room = least
    for first in lane:
        yield Lookahead(itertools.chain([first], lane), size, room, least)
        room = min(2 * room, _BATCH_CHARACTERS)


def _shortfall(passes: list[_SourcePass], size: int) -> str:
    """A message about the sources that ended without a chunk; "" if there are none."""
    short = [each for each in passes if each.ended and not each.report.tokens]
    if not short:
        return ""
    tokens, name = max((len(each.cutters[0].waiting), each.report.name) for each in short)
    others = f", as have {len(short) - 1} more of the sources" if len(short) > 1 else ""
    remedy = "put short files in a folder, whose files are joined"
    return (
        f"{name} has too few tokens ({tokens}) for one chunk of {size}{others}; "
        f"{remedy if len(passes) > 1 else 'give more text'}, or lower --ctx-size."
    )


def in_turns(
    iterators: Sequence[Iterator[T]], weights: Sequence[float] | None = None
) -> Iterator[tuple[int, T]]:
    """Items, with the index of their iterator. With `weights`, it ends when one of them runs out.

    One that gives nothing at all does not count.
    """
    strides = [1 / Fraction(weight) for weight in weights or [1] * len(iterators)]
    # An item is due in the middle of its stride, so that any number of them has about the shares.
    queue = sorted((stride / 2, index, False) for index, stride in enumerate(strides))
    while queue:
        due, index, begun = heapq.heappop(queue)
        item = next(iterators[index], None)
        if item is not None:
            yield index, item
            heapq.heappush(queue, (due + strides[index], index, True))
        elif weights and begun:
            return


def shuffled(documents: Iterable[Document], seed: int, room: int) -> Iterator[Document]:
    """Each is drawn from those within `room` characters ahead. Long texts come in excerpts."""
    rng = random.Random(seed)
    held: list[tuple[Document, int]] = []
    size = 0
    for document in _in_excerpts(documents):
        text = document.plain() if isinstance(document, Conversation) else str(document)
        clips = document.clips if isinstance(document, Conversation) else ()
        held.append((document, max(len(text) + _CLIP_CHARACTERS * len(clips), _LEAST)))
        size += held[-1][1]
        while size > room:
            index = rng.randrange(len(held))
            held[index], held[-1] = held[-1], held[index]
            size -= held[-1][1]
            yield held.pop()[0]
    rng.shuffle(held)
    yield from (document for document, _ in held)


def _in_excerpts(documents: Iterable[Document]) -> Iterator[Conversation | RecordError | str]:
    for document in documents:
        if isinstance(document, Conversation | RecordError):
            yield document
            continue
        text = ""
        for piece in pieces(document):
            text += piece
            while len(text) > 2 * _EXCERPT:
                ends = (text.find(gap, _EXCERPT, 2 * _EXCERPT) + len(gap) for gap in _GAPS)
                end = next((end for end in ends if end > _EXCERPT), _EXCERPT)
                yield text[:end]
                text = text[end:]
        yield text

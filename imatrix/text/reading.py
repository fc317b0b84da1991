"""One pass over one source, from its first records to its last passage."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from imatrix.errors import SpellingError, TextError, doing
from imatrix.text.ahead import Ahead
from imatrix.text.cutter import Cutter
from imatrix.text.faults import Fault, Sample
from imatrix.text.mixing import in_turns
from imatrix.text.rendering import Prepared, Renderer
from imatrix.text.sources import Source
from imatrix.text.tokenizer import Tokenizer
from imatrix.text.windows import Tokens

# So many of a source's conversations go through the template before the run, or fewer large ones.
_VETTED_RECORDS, _VETTED_CHARACTERS = 128, 1 << 20


class Passage(NamedTuple):
    """The text of one chunk. Those of a lane follow each other in the source."""

    lane: int
    tokens: Tokens


class Reading:
    def __init__(self, source: Source, tokenizer: Tokenizer, size: int, framed: bool) -> None:
        self._source = source
        self._renderer = Renderer(
            source.name, tokenizer, source.options, source.template, source.lenient
        )
        self.report = self._renderer.report
        self.cutters = [Cutter(tokenizer, size, framed) for _ in source.lanes]
        self.ended = False
        sample = Sample()
        self._lanes = [
            self._vetted(map(self._renderer.prepare, lane), sample) for lane in source.documents()
        ]
        sample.require_few(source.options.max_faulty)

    def passages(self, whole: bool = False) -> Iterator[Passage]:
        """For the `whole` text, each lane ends with what is left of it."""
        source, (first, *others) = self._source, self.cutters
        lanes = [self._cut(*pair, whole) for pair in zip(self.cutters, self._lanes, strict=True)]
        # A folder is one source, and so drops one remainder, however many lanes it has.
        rests = ((0, tokens) for other in others if not whole for tokens in first.add_rest(other))
        try:
            with doing(f"tokenizing {source.name}"):
                for lane, tokens in itertools.chain(in_turns(lanes), rests):
                    source.tell_fields()
                    self.report.tokens += len(tokens)
                    yield Passage(lane, tokens)
        except SpellingError as error:
            raise TextError(f"{source.name}: {error}") from None
        source.tell_fields()
        self.ended = True

    def _vetted(
        self, lane: Iterator[Prepared | Fault], sample: Sample
    ) -> Iterator[Prepared | Fault]:
        """Reads ahead into `sample`, unless the lane starts with text, which no template judges."""
        least = _VETTED_CHARACTERS // _VETTED_RECORDS
        room = max(_VETTED_CHARACTERS // len(self.cutters), 4 * least)
        started = False

        def size(item: Prepared | Fault) -> int:
            nonlocal started
            first, started = not started, True
            if isinstance(item, Fault):
                sample.add(item, usable=False)
                return least
            sample.add(item.loss)
            if isinstance(item.text, str) and (item.templated or not first):
                return max(len(item.text), least)
            return room

        return lane if self._source.lenient else itertools.chain(Ahead(lane, size, room), lane)

    def _cut(
        self, cutter: Cutter, lane: Iterator[Prepared | Fault], whole: bool
    ) -> Iterator[Tokens]:
        for document in lane:
            if isinstance(document, Fault):
                self._renderer.skip(document)
            else:
                yield from cutter.add_document(document, self._renderer.tokens(document))
        if whole and len(cutter.waiting):
            yield cutter.waiting

"""Sources -> chunks of tokens."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from imatrix.errors import TextError
from imatrix.formats.provenance import SourceRecord
from imatrix.options.text import TextOptions
from imatrix.text import sources
from imatrix.text.ahead import Kept
from imatrix.text.cutter import Cutter
from imatrix.text.mixing import in_turns
from imatrix.text.reading import Passage, Reading
from imatrix.text.rendering import SourceReport
from imatrix.text.streams import find_encoding
from imatrix.text.tokenizer import Tokenizer
from imatrix.text.windows import Tokens

log = logging.getLogger(__name__)

#: Counts the changes to the tokens that a text gives.
EDITION = 2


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
        if reread and isinstance(texts, Iterator):
            texts = Kept(texts)
        self.options = options or TextOptions()
        find_encoding(self.options.encoding)
        self._sources = sources.from_names(files, self.options)
        if texts is not None:
            self._sources.append(sources.from_texts(texts, self.options))
        self._built_in = not self._sources
        self._sources = self._sources or [sources.built_in(self.options)]
        #: One for each source, fit to be published.
        self.names = [source.public_name for source in self._sources]
        weights = [source.options.weight for source in self._sources]
        self._weights = [weight or 1.0 for weight in weights] if any(weights) else None
        self._cutting: tuple[Tokenizer, int] | None = None
        self._readings: list[Reading] = []
        self._origins: list[int] = []  # The source of each chunk so far.
        self._ended = self._told = False
        self._digest: str | None = None

    @property
    def paths(self) -> list[Path]:
        """The files that will be read, with the chat templates."""
        templates = dict.fromkeys(source.options.chat_template_file for source in self._sources)
        texts = [path for source in self._sources for path in source.paths]
        return [*map(Path, filter(None, templates)), *texts]

    @property
    def reports(self) -> list[SourceReport]:
        """Of each source, as far as it has been read."""
        return [reading.report for reading in self._readings]

    @property
    def source_index(self) -> int:
        """The place in `names` of the source that gave the latest chunk."""
        return self._origins[-1]

    def particulars(self) -> list[Any]:
        """What sets its sources apart besides their files: their own options and Hub commits.

        A private dataset's address is among them, so only their digest may be published.
        """
        shared = self.options.affecting_results()
        found = [
            [source.commit and f"{source.name} {source.commit}", options != shared and options]
            for source in self._sources
            for options in [source.options.affecting_results()]
        ]
        return found if any(map(any, found)) else []

    def records(self, chunks: Iterable[int] | None = None) -> list[SourceRecord]:
        """Names and contents of all sources, or of those that gave the chunks of these numbers."""
        used = range(len(self._sources)) if chunks is None else {self._origins[n] for n in chunks}
        return [self._sources[index].record for index in sorted(used)]

    def content_digest(self) -> str:
        """Tells pipes and `texts` apart by their first million characters; "" if there are none."""
        if self._digest is None:
            openings = [list(source.opening()) for source in self._sources if source.opening]
            digest = hashlib.sha256(json.dumps(openings).encode())
            self._digest = digest.hexdigest()[:32] if openings else ""
        return self._digest

    def chunks(self, tokenizer: Tokenizer, size: int, *, framed: bool = False) -> Iterator[Tokens]:
        """Chunks of `size` tokens, from each source in turn. Each call starts from the top."""
        cutter = Cutter(tokenizer, size, framed)
        for _, passage in self.passages(tokenizer, size, framed):
            yield cutter.chunk(passage.tokens)
        self.tell_losses()

    def passages(
        self, tokenizer: Tokenizer, size: int, framed: bool, whole: bool = False
    ) -> Iterator[tuple[int, Passage]]:
        """The text of each chunk, with its source's index. `whole` adds what fills no chunk."""
        tokenizer = tokenizer.forgiving() if self._built_in else tokenizer
        self._cutting = tokenizer, Cutter(tokenizer, size, framed).room
        self._origins, self._ended, self._told = [], False, False
        readings = [Reading(source, tokenizer, size, framed) for source in self._sources]
        self._readings, unheard = readings, list(readings)
        for index, passage in in_turns([each.passages(whole) for each in readings], self._weights):
            self._origins.append(index)
            while unheard and (unheard[-1].ended or unheard[-1].report.tokens):
                unheard.pop()
                if not unheard:  # All have had a turn.
                    self._tell_short(readings, size)
            yield index, passage
        self._ended = True
        if not self._origins:
            losses = "".join(f" Records: {loss}." for r in self.reports for loss in r.losses()[:1])
            raise TextError(_shortfall(_short(readings), size, len(readings)) + losses)
        if unheard:
            self._tell_short(readings, size)
        if not all(reading.ended for reading in readings):
            first = next(r.report.name for r in readings if r.ended and r.report.tokens)
            log.info("The text ends with %s, since more would upset the weights.", first)

    def tell_losses(self) -> None:
        """Says once how many records have been skipped, or have lost a piece."""
        for report in () if self._told or self._built_in else self.reports:
            if losses := report.losses():
                total = report.documents + report.skipped
                log.warning(
                    "Of %d records read from %s: %s.", total, report.name, "; ".join(losses[:5])
                )
        self._told = True

    def estimate_chunks(self) -> int | None:
        """About how many chunks there are in all; None if that cannot be told, or not yet."""
        if self._ended:
            return len(self._origins)
        sizes = [source.characters for source in self._sources]
        if self._cutting is None or None in sizes:
            return None
        tokenizer, room = self._cutting
        if (rate := tokenizer.tokens_per_character) is None:
            return None
        counts = [int((size or 0) * rate / room) for size in sizes]
        total = sum(counts)
        if weights := self._weights:
            rounds = (
                count / weight for count, weight in zip(counts, weights, strict=True) if count
            )
            total = min(total, int(min(rounds, default=0) * sum(weights)))
        return max(len(self._origins), total)

    def _tell_short(self, readings: list[Reading], size: int) -> None:
        if short := _short(readings):
            log.warning("%s", _shortfall(short, size, len(self._sources)))


def _short(readings: list[Reading]) -> list[tuple[int, str]]:
    """The tokens and the name of each source that ended without a chunk."""
    found = (each for each in readings if each.ended and not each.report.tokens)
    return [(len(each.cutters[0].waiting), each.report.name) for each in found]


def _shortfall(short: list[tuple[int, str]], size: int, sources: int) -> str:
    tokens, name = max(short)
    others = f", as have {len(short) - 1} more of the sources" if len(short) > 1 else ""
    remedy = "put short files in a folder, whose files are joined"
    return (
        f"{name} has too few tokens ({tokens}) for one chunk of {size}{others}; "
        f"{remedy if sources > 1 else 'give more text'}, or lower --ctx-size."
    )

"""The chunks that an evaluation scores, each with the source that it came from."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.errors import OptionError, TextError
from imatrix.media import Media, is_scorable
from imatrix.options.text import TextOptions
from imatrix.options.values import FilePath
from imatrix.stages.evaluate import built_in
from imatrix.text.chunks import Corpus
from imatrix.text.readers.files import read_template
from imatrix.text.tokenizer import Tokenizer

MOST_TOKENS = 1 << 26


def second_half(size: int) -> int:
    """The tokens of a chunk's second half that another follows, which llama-perplexity scores."""
    return size - size // 2 - 1


@dataclass(frozen=True)
class Passages:
    tokens: NDArray[np.int32]
    """A row for each chunk."""
    origins: NDArray[np.int32]
    """For each chunk, its source's place in `sources`."""
    sources: Sequence[str]
    first: int
    """How many of the text's chunks come before these."""
    contents: Sequence[list[str]] = ()
    """For each source, the digests by which a model's calibration text is recognized."""
    marks: NDArray[np.bool_] | None = None
    """For each chunk, which of its last tokens count. Without them, its second half does."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def size(self) -> int:
        return int(self.tokens.shape[1])

    @property
    def scored(self) -> int:
        """The predictions that are computed for each chunk."""
        return second_half(self.size) if self.marks is None else int(self.marks.shape[1])

    @property
    def first_scored(self) -> int:
        """The token that makes the first of them."""
        return self.size - 1 - self.scored

    @property
    def counted(self) -> NDArray[np.bool_]:
        """Those of them that go into the figures."""
        counted = is_scorable(self.tokens[:, self.first_scored :])
        return counted if self.marks is None else counted & self.marks

    def part(self, start: int, stop: int | None) -> "Passages":
        some = slice(start, stop)
        tokens = self.tokens[some]
        origins = self.origins[some]
        marks = None if self.marks is None else self.marks[some]
        return replace(self, tokens=tokens, origins=origins, marks=marks, first=self.first + start)

    def by_source(self) -> dict[str, NDArray[np.bool_]]:
        """Which chunks each source has, if it has any."""
        return {self.sources[index]: self.origins == index for index in np.unique(self.origins)}

    def digest(self) -> str:
        facts = ascii((self.size, self.first, list(self.sources))).encode()
        if self.marks is not None:
            facts += self.marks.tobytes()
        return hashlib.sha256(facts + self.origins.tobytes() + self.tokens.tobytes()).hexdigest()


class Text:
    """`files` and `texts`, or with neither a text that is no part of the built-in corpus."""

    def __init__(
        self, files: Sequence[FilePath], texts: Iterable[Any] | None, options: TextOptions
    ) -> None:
        self.given = bool(files) or texts is not None
        if options.mmproj and not self.given:
            raise OptionError("--mmproj needs a text with images or sound; give it with -f.")
        #: Of the chunks that have been cut, by the bytes of their tokens after the first.
        self.media: dict[bytes, Media] = {}
        #: What takes the place of the base's chat template, if anything does.
        self.template = read_template(options.chat_template_file)
        if self.given:
            self.corpus = Corpus(files, texts, options)
            return
        prose, *others = built_in.paths()
        own = TextOptions(chat_template_file=options.chat_template_file)
        self.corpus = Corpus([prose], None, own)
        self.corpus.paths += others  # `built_in` reads them, and work is known by them too.

    def cut(
        self, tokenizer: Tokenizer, size: int, framed: bool, first: int, count: int | None
    ) -> Passages:
        """`count` chunks from the one at `first`. By default, all of a given text."""
        if self.given:
            passages = self._cut_given(tokenizer, size, framed, first, count)
        else:
            passages = self._cut_built_in(tokenizer, size, framed)
            passages = passages.part(first, first + (count or built_in.usual_chunks(size)))
        if not len(passages):
            raise TextError(f"The text ends before chunk {first + 1}; lower --from-chunk.")
        if not framed and not passages.counted.any():
            raise TextError("Only images or sound are where text is scored; raise --ctx-size.")
        return passages

    def _cut_built_in(self, tokenizer: Tokenizer, size: int, framed: bool) -> Passages:
        chunks = built_in.cut(tokenizer, size, framed, self.template)
        tokens = np.stack([chunk.tokens for _, chunk in chunks])
        origins = np.array([kind for kind, _ in chunks], np.int32)
        marks = None if framed else np.stack([chunk.marks for _, chunk in chunks])
        return Passages(tokens, origins, list(built_in.KINDS), 0, self._contents(), marks)

    def _contents(self) -> list[list[str]]:
        return [record["content"] for record in self.corpus.records()]

    def _cut_given(
        self, tokenizer: Tokenizer, size: int, framed: bool, first: int, count: int | None
    ) -> Passages:
        corpus = self.corpus
        most = MOST_TOKENS // size
        stream = corpus.chunks(tokenizer, size, framed=framed)
        chunks = []
        origins = []
        for chunk in itertools.islice(stream, first, count and first + count):
            chunks.append(chunk)
            if corpus.media:
                self.media[chunk[1:].tobytes()] = corpus.media
            origins.append(corpus.source_index)
            expected = max(len(chunks), (corpus.estimate_chunks() or 0) - first)
            if min(expected, count or expected) > most:
                raise TextError(
                    f"The text has more than the {MOST_TOKENS:,} tokens that one evaluation "
                    f"takes; give --chunks {most} or fewer."
                )
        corpus.tell_losses()
        tokens = np.array(chunks, np.int32).reshape(-1, size)
        names = _distinct(corpus.names)
        return Passages(tokens, np.array(origins, np.int32), names, first, self._contents())


def _distinct(names: Iterable[str]) -> list[str]:
    """Files in two folders may have one name."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        found[next(n for n in itertools.chain([name], numbered) if n not in found)] = None
    return list(found)

"""The chunks that an evaluation scores, each with the source that it came from."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.errors import OptionError, TextError
from imatrix.media import Media, is_scorable
from imatrix.options.text import TextOptions
from imatrix.options.values import FilePath
from imatrix.text.chunks import Corpus
from imatrix.text.tokenizer import Tokenizer

BUILT_IN = "built-in evaluation text"
MOST_TOKENS = 1 << 26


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

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def size(self) -> int:
        return int(self.tokens.shape[1])

    @property
    def counted(self) -> NDArray[np.bool_]:
        """The predictions of each chunk's second half that go into the figures."""
        return is_scorable(self.tokens[:, self.size // 2 :])

    def part(self, start: int, stop: int | None) -> "Passages":
        some = slice(start, stop)
        tokens = self.tokens[some]
        origins = self.origins[some]
        return replace(self, tokens=tokens, origins=origins, first=self.first + start)

    def by_source(self) -> dict[str, NDArray[np.bool_]]:
        """Which chunks each source has, if it has any."""
        return {self.sources[index]: self.origins == index for index in np.unique(self.origins)}

    def digest(self) -> str:
        facts = ascii((self.size, self.first, list(self.sources))).encode()
        return hashlib.sha256(facts + self.origins.tobytes() + self.tokens.tobytes()).hexdigest()


class Text:
    """`files` and `texts`, or with neither a text that is no part of the built-in corpus."""

    def __init__(
        self, files: Sequence[FilePath], texts: Iterable[Any] | None, options: TextOptions
    ) -> None:
        self.given = bool(files) or texts is not None
        if options.mmproj and not self.given:
            raise OptionError("--mmproj needs a text with images or sound; give it with -f.")
        if not self.given:
            files = [str(resources.files("imatrix.data") / "evaluation.txt")]
            options = TextOptions()
        self.corpus = Corpus(files, texts, options)
        #: Of the chunks that have been cut, by the bytes of their tokens after the first.
        self.media: dict[bytes, Media] = {}

    def cut(
        self, tokenizer: Tokenizer, size: int, framed: bool, first: int, count: int | None
    ) -> Passages:
        corpus = self.corpus
        most = MOST_TOKENS // size
        stream = corpus.chunks(
            tokenizer if self.given else tokenizer.forgiving(), size, framed=framed
        )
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
        if not chunks:
            raise TextError(f"The text ends before chunk {first + 1}; lower --from-chunk.")
        if not framed and not is_scorable(np.stack(chunks)[:, size // 2 :]).any():
            raise TextError("Only images or sound are where text is scored; raise --ctx-size.")
        corpus.tell_losses()
        names = _distinct(corpus.names) if self.given else [BUILT_IN]
        contents = [record["content"] for record in corpus.records()]
        return Passages(np.stack(chunks), np.array(origins, np.int32), names, first, contents)


def _distinct(names: Iterable[str]) -> list[str]:
    """Files in two folders may have one name."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        found[next(n for n in itertools.chain([name], numbered) if n not in found)] = None
    return list(found)

"""What some chunks have yielded. A task's, a window's, a pass's and a whole run's all add alike."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.matrix import Imatrix
from imatrix.media import Media


class Chunk(NamedTuple):
    position: int  # In this run, from 0.
    number: int  # In the text, as --from-chunk counts.
    tokens: NDArray[np.int32]
    digest: str  # Of this run's tokens up to here.
    media: Media | None = None  # What its negative tokens stand for.


def numbered(chunks: Iterable[tuple[int, NDArray[np.int32]]], position: int = 0) -> Iterator[Chunk]:
    digest = hashlib.sha256()
    for place, (number, tokens) in zip(itertools.count(position), chunks):
        digest.update(tokens.astype("<i4").tobytes())
        yield Chunk(place, number, tokens, digest.hexdigest()[:32])


@dataclasses.dataclass
class ChunkStats:
    matrix: Imatrix = dataclasses.field(default_factory=Imatrix)
    # A sample of the sums of the even and of the odd chunks, whose difference shows the error.
    even: Imatrix = dataclasses.field(default_factory=Imatrix)
    odd: Imatrix = dataclasses.field(default_factory=Imatrix)
    loss: float = 0.0  # Negative log-likelihood, summed over `scored` tokens.
    scored: int = 0
    # The chunks that were not finite: their number, and the first weight that showed it.
    left_out: dict[int, str] = dataclasses.field(default_factory=dict)
    taken: int = 0  # Chunks dealt with, those left out included.
    digest: str = ""  # The last one's.

    def add(self, later: "ChunkStats") -> None:
        self.matrix.add(later.matrix)
        self.even.add(later.even)
        self.odd.add(later.odd)
        self.loss += later.loss
        self.scored += later.scored
        self.left_out |= later.left_out
        self.taken += later.taken
        self.digest = later.digest or self.digest

    def drop_sums(self) -> None:
        """Frees them at once, since generators hold on to what they last gave."""
        self.matrix = Imatrix()
        self.even = Imatrix()
        self.odd = Imatrix()

    @property
    def good(self) -> int:
        return self.taken - len(self.left_out)

    @property
    def perplexity(self) -> float | None:
        mean = self.loss / self.scored if self.scored else math.nan
        return math.exp(mean) if mean < 700 else None

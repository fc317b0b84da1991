"""The order of things: sources that take turns, and documents that are shuffled."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import TypeVar

from imatrix.text.conversations import Conversation
from imatrix.text.faults import Fault
from imatrix.text.records import Document
from imatrix.text.tokenizer import pieces

T = TypeVar("T")

SHUFFLED_CHARACTERS = 1 << 24
_LEAST = 800  # Characters for which even a tiny document counts, so that at most 20,000 are held.
_PASSAGE = 4096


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
        if (item := next(iterators[index], None)) is not None:
            yield index, item
            heapq.heappush(queue, (due + strides[index], index, True))
        elif weights and begun:
            return


def shuffled(documents: Iterable[Document], seed: int, room: int) -> Iterator[Document]:
    """Each is drawn from those within `room` characters ahead. Long texts come in passages."""
    rng = random.Random(seed)
    held: list[tuple[Document, int]] = []
    size = 0
    for document in _in_passages(documents):
        text = document.plain() if isinstance(document, Conversation) else str(document)
        held.append((document, max(len(text), _LEAST)))
        size += held[-1][1]
        while size > room:
            index = rng.randrange(len(held))
            held[index], held[-1] = held[-1], held[index]
            size -= held[-1][1]
            yield held.pop()[0]
    rng.shuffle(held)
    yield from (document for document, _ in held)


def _in_passages(documents: Iterable[Document]) -> Iterator[Conversation | Fault | str]:
    for document in documents:
        if isinstance(document, Conversation | Fault):
            yield document
            continue
        text = ""
        for piece in pieces(document):
            text += piece
            while len(text) > 2 * _PASSAGE:
                ends = (
                    (text.find(gap, _PASSAGE, 2 * _PASSAGE), gap) for gap in ("\n\n", "\n", " ")
                )
                end = next((at + len(gap) for at, gap in ends if at >= 0), _PASSAGE)
                yield text[:end]
                text = text[end:]
        yield text

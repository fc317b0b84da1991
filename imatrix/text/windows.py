"""Tokenize a text of any length piece by piece, with the result of doing it at once.

A tokenizer errs only near the ends of an excerpt. So consecutive windows overlap, and are spliced
where they agree. Tokens carry no positions, and searching one window for the other's tokens goes
wrong in repetitive text. The overlap is therefore also tokenized alone:

    earlier   ...........=========xx      ends where the overlap ends: compare from the right
    overlap            xx=========xx
    later              xx=========...........      starts where it starts: compare from the left

Nothing here depends on the kind of vocabulary.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

# Within one word, number or run of blanks, the far end can decide the tokens at the near end:
# WordPiece discards a word for one unknown letter. So an overlap is laid across the end of a word.
_WORD_END = re.compile(r"\S[ \t\n]|[^\W_][!-/:-@、。，！？]")
_AGREEING_TOKENS = 8
# Digits are taken in threes and long runs in the longest token, counted from wherever an excerpt
# starts. Moving the start finds the one that is in step.
_SHIFTS = 256


@dataclass(frozen=True)
class Sizes:
    """In characters."""

    first: int = 4096
    largest: int = 32768
    overlap: int = 512
    longest_word: int = 65536


class _Text:
    """The part of a text that has been read and not yet dropped."""

    def __init__(self, pieces: Iterable[str], sizes: Sizes) -> None:
        self._pieces = iter(pieces)
        self._sizes = sizes
        self.held = ""

    def has(self, length: int) -> bool:
        while len(self.held) < length and (piece := next(self._pieces, None)) is not None:
            self.held += piece
        return len(self.held) >= length

    def window_end(self, least: int) -> int:
        """Half an overlap past the first end of a word after `least`."""
        self.has(least + self._sizes.longest_word)
        found = _WORD_END.search(self.held, least, least + self._sizes.longest_word)
        if not found and not self.has(least + self._sizes.longest_word):
            return len(self.held)
        end = (found.start() if found else least) + self._sizes.overlap // 2
        return end if self.has(end) else len(self.held)


def stream(
    tokenize: Callable[[str], Tokens], pieces: Iterable[str], sizes: Sizes | None = None
) -> Iterator[Tokens]:
    """The tokens of the joined `pieces`, which are read only a little ahead of what is taken."""
    sizes = sizes or Sizes()
    text = _Text(pieces, sizes)
    if not text.has(1):
        return
    step = sizes.first
    end = text.window_end(step)
    tokens, given = tokenize(text.held[:end]), 0
    while text.has(end + 1):
        step = min(2 * step, sizes.largest)
        next_end = text.window_end(end + step)
        splice = _splice(tokenize, text.held[:next_end], end, tokens[given:], sizes.overlap)
        if splice:
            start, kept, later, skipped = splice
            yield tokens[given : given + kept]
            tokens, given = later, skipped
        elif end < 4 * sizes.longest_word:
            start, tokens = 0, tokenize(text.held[:next_end])
        else:  # One endless word. Cutting it keeps memory bounded, and loses no character.
            yield tokens[given:]
            start, tokens, given = end, tokenize(text.held[end:next_end]), 0
        text.held, end = text.held[start:], next_end - start
    yield tokens[given:]


def _splice(
    tokenize: Callable[[str], Tokens], text: str, end: int, earlier: Tokens, length: int
) -> tuple[int, int, Tokens, int] | None:
    """Continue `earlier`, which reaches to `end`, with a window that reaches to the end of `text`.

    Gives that window's start, how many earlier tokens to keep, its tokens, and how many to skip.
    """
    for start in range(end - length, max(end - length - _SHIFTS, 0), -1):
        overlap = tokenize(text[start:end])
        needed = min(_AGREEING_TOKENS, (len(overlap) + 1) // 2)
        shared = _common_prefix(earlier[::-1], overlap[::-1])
        if shared >= needed:
            later = tokenize(text[start:])
            skipped = len(overlap) - shared
            if _common_prefix(overlap, later) - skipped < needed:
                return None
            return start, len(earlier) - shared, later, skipped
    return None


def _common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

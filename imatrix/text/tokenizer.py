"""A model's tokenizer, for texts of any length.

A text is tokenized piece by piece, with the result of doing it at once. A tokenizer errs only near
the ends of an excerpt. So consecutive windows overlap, and are spliced where they agree. Tokens
carry no positions, and searching one window for the other's tokens goes wrong in repetitive text.
The overlap is therefore also tokenized alone:

    earlier   ...........=========xx      ends where the overlap ends: compare from the right
    overlap            xx=========xx
    later              xx=========...........      starts where it starts: compare from the left

Nothing here depends on the kind of vocabulary.
"""

import contextlib
import itertools
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from imatrix.errors import SpellingError
from imatrix.media import Projection
from imatrix.text.clips import Clip

Tokens = NDArray[np.int32]
#: A text, and whether special tokens are read in it.
Request = tuple[str, bool]

# Within one word, number or run of blanks, the far end can decide the tokens at the near end:
# WordPiece discards a word for one unknown letter. So an overlap is laid across the end of a word.
_WORD_END = re.compile(r"\S[ \t\n]|[^\W_][!-/:-@、。，！？]")
_AGREEING_TOKENS = 8
# Digits are taken in threes and long runs in the longest token, counted from wherever an excerpt
# starts. Moving the start finds the one that is in step.
_SHIFTS = 256
_PIECE = 65536
_BLANKS = " \t\n\v\f\r"
#: Breaks up a marker's spelling inside a message, so that only a chat template's own markers become
#: special tokens. It is made of digits, which pass unchanged through the template's filters.
GUARD = str(uuid.uuid4().int | 1 << 127)


@dataclass(eq=False)
class Tokenizer:
    """`tokenize(text, parse_special)` adds neither opening nor closing tokens."""

    tokenize: Callable[[str, bool], Tokens]
    size: int
    #: Overwrites the first token of each chunk, in vocabularies that ask for it.
    bos: int | None = None
    #: What the vocabulary puts before and after a whole text.
    opening: Sequence[int] = ()
    closing: Sequence[int] = ()
    #: Spelling -> (token, whether it eats blanks before it, and after it), for the tokens that
    #: only `parse_special` finds.
    markers: Mapping[str, tuple[int, bool, bool]] = field(default_factory=dict, repr=False)
    #: Chat templates, "default" and "tool_use", and their `bos_token` and the like.
    templates: Mapping[str, str] = field(default_factory=dict, repr=False)
    token_names: Mapping[str, str] = field(default_factory=dict)
    #: Where each call costs more than a short text's tokens do, this takes many in one.
    tokenize_all: Callable[[Sequence[Request]], list[Tokens]] | None = None
    #: Takes a clip, and the number of those before it in its record.
    project: Callable[[Clip, int], Projection] | None = None
    _characters: int = field(default=0, init=False, repr=False)
    _tokens: int = field(default=0, init=False, repr=False)

    @classmethod
    def remote(
        cls, tokenize_all: Callable[[Sequence[Request]], list[Tokens]], **facts: Any
    ) -> Self:
        """One whose vocabulary is in another process."""
        return cls(lambda *request: tokenize_all([request])[0], tokenize_all=tokenize_all, **facts)

    def ahead(self, requests: Iterable[Request]) -> dict[Request, Tokens]:
        """The tokens of those that are short, to give to `stream` as `known`."""
        short = [each for each in dict.fromkeys(requests) if 0 < len(each[0]) <= WindowSizes.first]
        if self.tokenize_all and len(short) > 1:
            with contextlib.suppress(SpellingError):  # It is raised when its text's turn comes.
                return dict(zip(short, self.tokenize_all(short), strict=True))
        return {}

    def stream(
        self,
        text: str | Iterable[str],
        parse_special: bool = False,
        known: Mapping[Request, Tokens] | None = None,
    ) -> Iterator[Tokens]:
        """The tokens of one text, whole or in pieces, computed as they are taken."""
        if known and isinstance(text, str) and (text, parse_special) in known:
            return iter([self._counted(text, known[text, parse_special])])
        return in_windows(lambda w: self._counted(w, self.tokenize(w, parse_special)), pieces(text))

    def guard(self, text: str) -> str:
        """`text` with a `GUARD` inside each marker."""
        cuts = [start + 1 for start, _ in self._markers_in(text)]
        return GUARD.join(text[a:b] for a, b in itertools.pairwise([0, *cuts, None]))

    def stretches(self, text: str) -> Iterator[Request | int]:
        """Whole markers become special tokens. As in llama.cpp, each stretch between goes alone."""
        if GUARD not in text:
            yield text, True
            return
        done = 0
        eaten = ""
        for start, marker in self._markers_in(text):
            # A marker of one character cannot be broken up, but its guard follows it.
            if start < done or text.startswith(GUARD, start + 1):
                continue
            token, eats_before, eats_after = self.markers[marker]
            between = text[done:start].lstrip(eaten).rstrip(_BLANKS if eats_before else "")
            yield between.replace(GUARD, ""), False
            yield token
            done = start + len(marker)
            eaten = _BLANKS if eats_after else ""
        yield text[done:].lstrip(eaten).replace(GUARD, ""), False

    def stream_guarded(
        self, text: str, known: Mapping[Request, Tokens] | None = None
    ) -> Iterator[Tokens]:
        """The tokens of its `stretches`."""
        for stretch in self.stretches(text):
            if isinstance(stretch, int):
                yield np.array([stretch], np.int32)
            else:
                yield from self.stream(*stretch, known)

    def forgiving(self) -> "Tokenizer":
        """One that leaves out the characters that the vocabulary cannot spell."""

        def tokenize(text: str, parse_special: bool) -> Tokens:
            try:
                return self.tokenize(text, parse_special)
            except SpellingError as error:
                dropped = dict.fromkeys(map(ord, error.characters))
                return self.tokenize(text.translate(dropped), parse_special)

        return replace(self, tokenize=tokenize)

    @cached_property
    def special(self) -> frozenset[int]:
        """The tokens of the `markers`."""
        return frozenset(token for token, _, _ in self.markers.values())

    @property
    def tokens_per_character(self) -> float | None:
        """In what has been streamed so far."""
        return self._tokens / self._characters if self._characters else None

    def _counted(self, text: str, tokens: Tokens) -> Tokens:
        self._characters += len(text)
        self._tokens += len(tokens)
        return tokens

    def _markers_in(self, text: str) -> Iterator[tuple[int, str]]:
        """Each place where a marker starts, with the longest marker there."""
        initials, lengths = self._marker_index
        for initial in initials.finditer(text):
            start = initial.start()
            for length in lengths:
                marker = text[start : start + length]
                if marker in self.markers:
                    yield start, marker
                    break

    @cached_property
    def _marker_index(self) -> tuple[re.Pattern[str], list[int]]:
        """Some vocabularies have 100,000 markers: too many for one regular expression."""
        initials = "".join({re.escape(marker[0]) for marker in self.markers})
        lengths = sorted({len(marker) for marker in self.markers}, reverse=True)
        return re.compile(f"[{initials}]" if initials else "(?!)"), lengths


def pieces(text: str | Iterable[str]) -> Iterable[str]:
    """A text in parts that are cheap to copy."""
    if isinstance(text, str):
        return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    return text


@dataclass(frozen=True)
class WindowSizes:
    """In characters."""

    first: int = 4096
    largest: int = 32768
    overlap: int = 512
    longest_word: int = 65536


class _Text:
    """The part of a text that has been read and not yet dropped."""

    def __init__(self, pieces: Iterable[str], sizes: WindowSizes) -> None:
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


def in_windows(
    tokenize: Callable[[str], Tokens], pieces: Iterable[str], sizes: WindowSizes | None = None
) -> Iterator[Tokens]:
    """The tokens of the joined `pieces`, which are read only a little ahead of what is taken."""
    sizes = sizes or WindowSizes()
    text = _Text(pieces, sizes)
    if not text.has(1):
        return
    step = sizes.first
    end = text.window_end(step)
    tokens = tokenize(text.held[:end])
    given = 0
    while text.has(end + 1):
        step = min(2 * step, sizes.largest)
        next_end = text.window_end(end + step)
        splice = _splice(tokenize, text.held[:next_end], end, tokens[given:], sizes.overlap)
        if splice:
            start, kept, tokens, given = splice
            yield kept
        elif end < 4 * sizes.longest_word:
            start = 0
            tokens = tokenize(text.held[:next_end])
        else:  # One endless word. Cutting it keeps memory bounded, and loses no character.
            yield tokens[given:]
            start = end
            tokens = tokenize(text.held[end:next_end])
            given = 0
        text.held = text.held[start:]
        end = next_end - start
    yield tokens[given:]


def _splice(
    tokenize: Callable[[str], Tokens], text: str, end: int, earlier: Tokens, length: int
) -> tuple[int, Tokens, Tokens, int] | None:
    """Continue `earlier`, which reaches to `end`, with a window that reaches to the end of `text`.

    Gives that window's start, the earlier tokens to keep, its tokens, and how many to skip.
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
            return start, earlier[: len(earlier) - shared], later, skipped
    return None


def _common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

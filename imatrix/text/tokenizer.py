"""A model's tokenizer as the text side sees it: one function and some facts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from imatrix.errors import SpellingError
from imatrix.text import windows
from imatrix.text.windows import Tokens

_PIECE = 65536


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
    _characters: int = field(default=0, init=False, repr=False)
    _tokens: int = field(default=0, init=False, repr=False)

    def stream(self, text: str | Iterable[str], parse_special: bool = False) -> Iterator[Tokens]:
        """The tokens of one text, whole or in pieces, computed as they are taken."""

        def counted(window: str) -> Tokens:
            tokens = self.tokenize(window, parse_special)
            self._characters += len(window)
            self._tokens += len(tokens)
            return tokens

        return windows.stream(counted, pieces(text))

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


def pieces(text: str | Iterable[str]) -> Iterable[str]:
    """A text in parts that are cheap to copy."""
    if isinstance(text, str):
        return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    return text

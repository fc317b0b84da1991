"""The records in JSON text, one at a time, however they are laid out.

JSON Lines, an array and indented objects one after another are all a row of values. The standard
decoder takes them off the front of the text. Unlike event parsers, it accepts the NaN that Python
writes into datasets, and it says where a fault is.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from imatrix.errors import TextError
from imatrix.text.chat.conversations import is_conversation
from imatrix.text.readers.records import Records
from imatrix.text.readers.streams import OpenFile

SUFFIXES = (".json", ".jsonl", ".ndjson")
_RARE_SUFFIXES = (".jsonlines", ".jl")
#: The most characters in one record.
RECORD_LIMIT = 32_000_000
# Files that were joined with `cat` have byte order marks between their records.
_CONTENT = re.compile(r"[^\s\ufeff]")
_LIST_OF_MESSAGES = re.compile(r'\[\s*\{\s*"(role|from|content|value)"')
_LOOKS_LIKE_RECORDS = re.compile(r'\s*([\[{]\s*)+"')
_DECODER = json.JSONDecoder()


def read(file: OpenFile) -> Records | None:
    looks_so = _LOOKS_LIKE_RECORDS.match(file.start)
    # A .txt file is never second-guessed, unless an option says that there are records.
    if file.suffix in SUFFIXES + _RARE_SUFFIXES or (looks_so and (file.named or not file.suffix)):
        return values(file.text, file.label)
    return None


def values(pieces: Iterable[str], label: str) -> Records:
    """Each value at the top, or in an array at the top."""
    reader = _Reader(iter(pieces), label)
    while first := reader.peek():
        if first == "[" and not reader.at_conversation():
            yield from reader.items()
        else:
            yield reader.value()


class _Reader:
    def __init__(self, pieces: Iterator[str], label: str) -> None:
        self._pieces = pieces
        self._label = label
        self._text = ""
        self._at = self._records = 0
        self._line = 1

    def peek(self) -> str:
        """Skip blanks, and give the next character; "" at the end."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read(1):
                return ""
        self._advance(found.start())
        return found.group()

    def at_conversation(self) -> bool:
        """Whether the array ahead is one record, a list of messages, and not a list of records."""
        if len(self._text) - self._at < 256:
            self._read(256)
        if not _LIST_OF_MESSAGES.match(self._text, self._at):
            return False
        first, _ = self._decode(self._text.index("{", self._at) - self._at)
        return is_conversation([first])

    def items(self) -> Records:
        self._at += 1
        while self.peek() != "]":
            yield self.value()
            after = self.peek()
            if after == ",":
                self._at += 1
            elif after != "]":
                cause = "a comma is missing" if after else "the file ends inside a list"
                raise self._fault(self._line, cause)
        self._at += 1

    def value(self) -> tuple[str, Any]:
        record, end = self._decode(0)
        self._records += 1
        place = f"{self._label}, line {self._line}"
        if self._records > self._line:
            place += f", record {self._records}"
        self._advance(end)
        return place, record

    def _decode(self, skip: int) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at + skip)
            except json.JSONDecodeError as error:
                held = len(self._text) - self._at
                # The longest thing that can be cut in two outside a string is an escaped pair.
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut and held > RECORD_LIMIT:
                    raise too_large(f"{self._label}, line {self._line}") from None
                if cut and self._read(min(held, RECORD_LIMIT - held) + 1):
                    continue
                raise self._syntax_fault(error) from None
            except (RecursionError, ValueError):
                raise self._fault(self._line, "nesting or a number is too large") from None

    def _read(self, least: int) -> bool:
        parts = []
        while least > 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            least -= len(piece)
        if any(parts):
            self._text = "".join([self._text[self._at :], *parts])
            self._at = 0
        return any(parts)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _syntax_fault(self, error: json.JSONDecodeError) -> TextError:
        # A record that lacks its end is only noticed on the next line; blame the last one read.
        before = self._text[self._at : error.pos].rstrip()
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return self._fault(self._line + before.count("\n"), cause[0].lower() + cause[1:])

    def _fault(self, line: int, cause: str) -> TextError:
        return TextError(
            f"{self._label}, line {line}: not valid JSON ({cause}); mend or remove that record, "
            "or if it is plain text, name the file .txt and leave out --field."
        )


def too_large(place: str) -> TextError:
    return TextError(
        f"{place}: one record has more than {RECORD_LIMIT:,} characters; "
        "split it, or save its text as a plain text file, which may be of any size."
    )

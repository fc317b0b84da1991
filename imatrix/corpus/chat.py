"""Conversations -> tokens, through the model's own chat template.

The template's markers must become special tokens, while the same spelling inside a message stays
text. So such spellings are broken up by a guard before rendering. What is still whole afterwards
is the template's, and the text between is tokenized with the guards removed.
"""

import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from imatrix.corpus.conversations import Conversation
from imatrix.corpus.templates import ChatTemplate, UnfitError
from imatrix.corpus.tokenizer import Tokenizer
from imatrix.corpus.windows import Tokens
from imatrix.errors import TextError

# Digits pass unchanged through a template's filters, such as tojson and upper.
_GUARD = str(uuid.uuid4().int | 1 << 127)
_BLANKS = " \t\n\v\f\r"


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer.templates, tokenizer.token_names)
        # Some vocabularies have 100,000 markers: too many for one regular expression.
        initials = "".join({re.escape(marker[0]) for marker in tokenizer.markers})
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")
        self._lengths = sorted({len(marker) for marker in tokenizer.markers}, reverse=True)

    def tokens(
        self, conversation: Conversation, parse_special: bool, lenient: bool = False
    ) -> Iterator[Tokens]:
        try:
            given = conversation
            if not parse_special:
                messages, tools = self._guarded([conversation.messages, conversation.tools])
                given = replace(conversation, messages=messages, tools=tools)
            text = self._template.render(given, reword=not lenient)
        except RecursionError:
            raise TextError(f"{conversation.place} is nested too deeply; remove it.") from None
        except UnfitError as error:
            if lenient:
                return self._tokenizer.stream(conversation.plain(), parse_special)
            cause = str(error).replace(_GUARD, "")
            raise TextError(f"{conversation.place}: {cause}.") from None
        return self._by_parts(text) if _GUARD in text else self._tokenizer.stream(text, True)

    def _markers(self, text: str) -> Iterator[tuple[int, str]]:
        """Each place where a marker starts, with the longest marker there."""
        for initial in self._initial.finditer(text):
            start = initial.start()
            for length in self._lengths:
                if (marker := text[start : start + length]) in self._tokenizer.markers:
                    yield start, marker
                    break

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item) for item in value]
        if not isinstance(value, str):
            return value
        cuts = [start + 1 for start, _ in self._markers(value)]
        return _GUARD.join(value[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def _by_parts(self, text: str) -> Iterator[Tokens]:
        """llama.cpp, too, tokenizes each stretch between special tokens alone."""
        done = 0
        eaten = ""
        for start, marker in self._markers(text):
            # A marker of one character cannot be broken up, but its guard follows it.
            if start < done or text.startswith(_GUARD, start + 1):
                continue
            token, eats_before, eats_after = self._tokenizer.markers[marker]
            between = text[done:start].lstrip(eaten).rstrip(_BLANKS if eats_before else "")
            yield from self._tokenizer.stream(between.replace(_GUARD, ""))
            yield np.array([token], np.int32)
            done, eaten = start + len(marker), _BLANKS if eats_after else ""
        yield from self._tokenizer.stream(text[done:].lstrip(eaten).replace(_GUARD, ""))

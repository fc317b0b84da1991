"""Conversations -> tokens, through the model's own chat template.

The template's markers must become special tokens, while the same spelling inside a message stays
text. So such spellings are broken up by a guard before rendering. What is still whole afterwards
is the template's, and the text between is tokenized with the guards removed.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from imatrix.errors import TextError
from imatrix.text.conversations import Conversation, Reasoning
from imatrix.text.faults import RecordError
from imatrix.text.jinja import UnfitError
from imatrix.text.marks import GUARD
from imatrix.text.preambles import Ration
from imatrix.text.templates import ChatTemplate, Rendered
from imatrix.text.tokenizer import Tokenizer
from imatrix.text.windows import Tokens

_BLANKS = " \t\n\v\f\r"


class Chat:
    """Serves one source."""

    def __init__(self, tokenizer: Tokenizer, templates: Mapping[str, str]) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(templates, tokenizer.token_names)
        self._initial, self._lengths = _marker_index(tokenizer)
        self.ration = Ration(tokenizer.token_names.get("bos_token", ""))

    def render(self, conversation: Conversation, parse_special: bool, reword: bool) -> Rendered:
        """A RecordError is this conversation's fault, and any other TextError the template's."""
        try:
            if not parse_special:
                messages, tools = self._guarded([conversation.messages, conversation.tools])
                conversation = replace(conversation, messages=messages, tools=tools)
            return self._template.render(conversation, reword)
        except RecursionError:
            raise RecordError(conversation.place, "is nested too deeply", "remove it") from None
        except UnfitError as error:
            raise TextError(f"{conversation.place}: {error}.") from None

    def tokens(self, text: str) -> Iterator[Tokens]:
        """Of what `render` gave."""
        return self._by_parts(text) if GUARD in text else self._tokenizer.stream(text, True)

    def _markers(self, text: str) -> Iterator[tuple[int, str]]:
        """Each place where a marker starts, with the longest marker there."""
        for initial in self._initial.finditer(text):
            start = initial.start()
            for length in self._lengths:
                if (marker := text[start : start + length]) in self._tokenizer.markers:
                    yield start, marker
                    break

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, Reasoning):  # Its tags are markers, as if the template wrote them.
            return value._replace(text=self._guarded(value.text))
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item) for item in value]
        if not isinstance(value, str):
            return value
        cuts = [start + 1 for start, _ in self._markers(value)]
        return GUARD.join(value[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def _by_parts(self, text: str) -> Iterator[Tokens]:
        """llama.cpp, too, tokenizes each stretch between special tokens alone."""
        done = 0
        eaten = ""
        for start, marker in self._markers(text):
            # A marker of one character cannot be broken up, but its guard follows it.
            if start < done or text.startswith(GUARD, start + 1):
                continue
            token, eats_before, eats_after = self._tokenizer.markers[marker]
            between = text[done:start].lstrip(eaten).rstrip(_BLANKS if eats_before else "")
            yield from self._tokenizer.stream(between.replace(GUARD, ""))
            yield np.array([token], np.int32)
            done, eaten = start + len(marker), _BLANKS if eats_after else ""
        yield from self._tokenizer.stream(text[done:].lstrip(eaten).replace(GUARD, ""))


@lru_cache(maxsize=1)
def _marker_index(tokenizer: Tokenizer) -> tuple[re.Pattern[str], list[int]]:
    """Some vocabularies have 100,000 markers: too many for one regular expression."""
    initials = "".join({re.escape(marker[0]) for marker in tokenizer.markers})
    lengths = sorted({len(marker) for marker in tokenizer.markers}, reverse=True)
    return re.compile(f"[{initials}]" if initials else "(?!)"), lengths

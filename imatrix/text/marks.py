"""Marks in each piece of a conversation, to see which pieces a template writes, and where."""

import re
import uuid
from collections import Counter
from typing import Any, NamedTuple

from imatrix.text.conversations import Message

REASONING, DEFINITIONS, CALLS = "reasoning", "tool definitions", "tool calls"
USUAL_ROLES = ("system", "user", "assistant")
WORDS = {role: f"the words of some of the {role}'s messages" for role in USUAL_ROLES}

# Digits pass unchanged through a template's filters, such as tojson and upper.
_KEY = str(uuid.uuid4().int | 1 << 127)[:20]
MARK = re.compile(_KEY + r"\d{7}")
#: Breaks up a spelling that is to stay text, until the text is tokenized.
GUARD = str(uuid.uuid4().int | 1 << 127)


class Piece(NamedTuple):
    what: str
    message: int  # -1 for a definition.
    #: False for a name, which templates repeat in ids, results and closing tags.
    once: bool = True


class Marked:
    """A copy of a conversation. Without its marks, it renders as the original does."""

    def __init__(self, messages: list[Message], tools: list[Any]) -> None:
        self.pieces: dict[str, Piece] = {}
        #: By a message's index, the mark before its words and that in its reasoning.
        self.starts: dict[int, str] = {}
        self.thoughts: dict[int, str] = {}
        self.messages = [self._message(m, index) for index, m in enumerate(messages)]
        self.tools = [self._definition(tool) for tool in tools]

    def faults(self, text: str) -> tuple[list[str], list[str]]:
        """What a template's `text` lacks, and what it has more than once."""
        counts = Counter(MARK.findall(text))
        dropped = [piece.what for mark, piece in self.pieces.items() if not counts[mark]]
        return dropped, [p.what for m, p in self.pieces.items() if p.once and counts[m] > 1]

    def _mark(self, what: str, message: int, once: bool = True) -> str:
        mark = f"{_KEY}{len(self.pieces):07}"
        self.pieces[mark] = Piece(what, message, once)
        return mark

    def _message(self, message: Message, index: int) -> Message:
        message = dict(message)
        role, content = message["role"], message["content"]
        silent = "reasoning" in message and "tool_calls" not in message
        if (words := content.strip()) or silent or role not in USUAL_ROLES:
            what = WORDS.get(role, f'messages with the role "{role[:40]}"')
            # They go inside the blanks, which a template may trim, and after an empty <think>.
            start = _BEFORE_WORDS.match(content).end()  # type: ignore[union-attr]
            end = max(start, len(content.rstrip())) if words else start
            first = self.starts[index] = self._mark(what, index)
            last = self._mark(what, index)
            message["content"] = content[:start] + first + content[start:end] + last + content[end:]
        if reasoning := message.get("reasoning"):
            self.thoughts[index] = self._mark(REASONING, index)
            words = reasoning.text.rstrip()
            text = words + self.thoughts[index] + reasoning.text[len(words) :]
            message["reasoning"] = reasoning._replace(text=text)
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return message

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        name = self._mark(CALLS, index, once=False) + call["function"]["name"]
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict) and arguments:
            (key, value), *others = arguments.items()
            arguments = {f"{key}{self._mark(CALLS, index, once=False)}": value, **dict(others)}
        elif isinstance(arguments, str):
            arguments += self._mark(CALLS, index)
        return call | {"function": {"name": name, "arguments": arguments}}

    def _definition(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        key = next((k for k in ("description", "name") if function.get(k)), None)
        if key is None or not isinstance(function[key], str):
            return tool
        mark = self._mark(DEFINITIONS, -1, once=key == "description")
        return tool | {"function": function | {key: mark + function[key]}}


EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>")
_BEFORE_WORDS = re.compile(rf"(?:{EMPTY_THOUGHT.pattern})?\s*")

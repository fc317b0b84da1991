"""Marks in each piece of a conversation, to see which pieces a template writes, and where.

They also show where to put back the reasoning that it leaves out.
"""

import re
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from imatrix.text.chat.conversations import Message, Reasoning

REASONING = "reasoning"
DEFINITIONS = "tool definitions"
CALLS = "tool calls"
USUAL_ROLES = ("system", "user", "assistant")
WORDS = {role: f"the words of some of the {role}'s messages" for role in USUAL_ROLES}

# Digits pass unchanged through a template's filters, such as tojson and upper.
_KEY = str(uuid.uuid4().int | 1 << 127)[:20]
MARK = re.compile(_KEY + r"\d{7}")
EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>")
_BEFORE_WORDS = re.compile(rf"(?:{EMPTY_THOUGHT.pattern})?\s*")
# What stands before and after reasoning. A template's source shows which pair is its model's.
_TAGS = (
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "\n<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<think>", "</think>"),
)

#: Gives the text of some messages, or "" if they are rejected. With True, it prompts an answer.
Render = Callable[[list[Message], bool], str]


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

    def dropped_and_repeated(self, text: str) -> tuple[list[str], list[str]]:
        counts = Counter(MARK.findall(text))
        dropped = [piece.what for mark, piece in self.pieces.items() if not counts[mark]]
        return dropped, [p.what for m, p in self.pieces.items() if p.once and counts[m] > 1]

    def _mark(self, what: str, message: int, once: bool = True) -> str:
        mark = f"{_KEY}{len(self.pieces):07}"
        self.pieces[mark] = Piece(what, message, once)
        return mark

    def _message(self, message: Message, index: int) -> Message:
        message = dict(message)
        role = message["role"]
        content = message["content"]
        silent = "reasoning" in message and "tool_calls" not in message
        words = content.strip()
        if words or silent or role not in USUAL_ROLES:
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


def restore_reasoning(text: str, marked: Marked, render: Render, source: str) -> str:
    """`text` is that of all the marked messages, from the template with this `source`.

    A template is made for prompts, so it drops the reasoning of earlier turns, or all of it. The
    model wrote each turn when that was the last, and with its reasoning. So the stretch that leads
    up to a turn's words is taken from the conversation as it was then. If even that lacks the
    reasoning, it goes between the template's own tags, where the template lets the model begin.
    """
    tags = next((pair for pair in _TAGS if pair[0].strip() in source), None)
    for index, thought in marked.thoughts.items():
        lead = None if thought in text else _lead(text, marked, index)
        if not lead:
            continue
        before, first = lead
        start = _after(text, before)
        end = text.index(first)
        then = _stretch(render(marked.messages[: index + 1], False), before)
        then, found, _ = then.partition(first)
        if not (found and MARK.findall(then) == [thought]):
            reasoning = marked.messages[index]["reasoning"]
            speaks = first in marked.starts.values()
            prompt = ""
            if tags or not speaks:
                prompt = _stretch(render(marked.messages[:index], True), before)
            then = _inserted(reasoning, text[start:end], prompt, tags, speaks)
        text = text[:start] + then + text[end:]
    return text


def _lead(text: str, marked: Marked, index: int) -> tuple[str, str] | None:
    """The mark before a message, or "", and the message's first. None if it is not there."""
    before = ""
    for mark in MARK.findall(text):
        if marked.pieces[mark].message == index:
            return before, mark
        before = mark
    return None


def _after(text: str, mark: str) -> int:
    return text.rindex(mark) + len(mark) if mark else 0


def _stretch(text: str, after: str) -> str:
    return text[_after(text, after) :] if after in text else ""


def _inserted(
    reasoning: Reasoning, lead: str, prompt: str, tags: tuple[str, str] | None, speaks: bool
) -> str:
    """`lead` with the reasoning in it. It leads up to a message's words, or else to its calls."""
    if tags:
        opening, closing = (re.escape(tag.strip()) for tag in tags)
        begun = re.compile(rf"{opening}(\s*)(?:{closing}\s*)?")
        opened = re.search(begun.pattern + r"\Z", prompt)
        empty = begun.search(lead)
        if reasoning.opening.strip() != tags[0].strip() or reasoning == Reasoning(reasoning.text):
            example = opened or empty
            on_lines = tags[0] == "<think>" and not (example and not example[1])
            reasoning = Reasoning(reasoning.text) if on_lines else Reasoning(reasoning.text, *tags)
        if empty:  # The template has begun it, or written one with nothing in it.
            return lead[: empty.start()] + reasoning.spelled() + lead[empty.end() :]
        prompt = prompt[: opened.start()] if opened else prompt
    if not (prompt and lead.startswith(prompt)):
        return lead + reasoning.spelled() if speaks else lead
    place = len(prompt)
    if speaks and not lead[place:].strip():
        place = len(lead)
    return lead[:place] + reasoning.spelled() + lead[place:]

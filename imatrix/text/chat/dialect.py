"""A chat template as a program, and the shape in which it wants its conversations.

The shape is learnt by giving it small ones.
"""

import contextlib
import copy
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from imatrix.errors import TextError
from imatrix.text.chat.conversations import PART_KEYS, PARTS, REASONING_FIELDS, Message, Reasoning
from imatrix.text.chat.marks import CALLS, DEFINITIONS, MARK, REASONING, Marked
from imatrix.text.chat.serialized import to_json
from imatrix.text.clips import MARKER
from imatrix.text.tokenizer import GUARD

_QUESTION: Message = {"role": "user", "content": "Why?"}
_ANSWER: Message = {"role": "assistant", "content": "Because."}
_FUNCTION = {"name": "find", "arguments": {"word": "why"}}
_CALL = {"id": "call_0123456789abcdef", "type": "function", "function": _FUNCTION}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "None.", "tool_call_id": _CALL["id"], "name": "find"}
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "Any"}}}
_TOOL = {"name": "find", "description": "Finds.", "parameters": _SCHEMA | {"required": ["word"]}}
_INSERTED = re.compile(f"{MARK.pattern}|{GUARD}|{MARKER.pattern}")
_TOOLS = [{"type": "function", "function": _TOOL}]
# Templates print today's date. A fixed one gives the same tokens when a run resumes tomorrow.
_TODAY = datetime(2025, 1, 15, 12)
_LONGEST_TEXT = 64_000_000  # Characters: twice the most in a record.


class RejectedError(Exception):
    """The template cannot take one conversation. The message has the cause."""


class Program:
    """Runs a template in jinja2's sandbox, with the conventions of transformers."""

    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {"documents": None, "add_generation_prompt": False, **token_names}
        self._defaults["datetime"] = _TODAY.strftime("%b %d %Y %H:%M:%S GMT")  # As llama.cpp has.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = to_json  # Jinja's own escapes HTML and sorts keys.
        environment.filters["from_json"] = json.loads
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_TODAY.strftime)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TextError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "give another with --chat-template-file, or give plain text"
            ) from error

    def run(self, **variables: Any) -> str:
        parts = []
        length = 0
        try:
            for part in self._template.generate(self._defaults | variables):
                parts.append(part)
                length += len(part)
                if length > _LONGEST_TEXT:
                    raise OverflowError(f"it writes more than {_LONGEST_TEXT:,} characters")
        except Exception as error:  # A template is a program, and can raise anything.
            raise RejectedError(" ".join(str(error).split())) from error
        return "".join(parts)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@dataclass(frozen=True)
class Dialect:
    program: Program
    #: Whether each content is a list of parts.
    in_parts: bool = False
    #: The field of a message that holds its reasoning, and whether every answer must have it.
    reasoning_field: str | None = None
    always_reasons: bool = False
    #: Whether a call's arguments are a string of JSON.
    serialized: bool = False
    #: The ids of calls: as "given", of "nine" letters and digits, or "named" after the function.
    ids: str = "given"
    #: Whether the template has any form for these.
    has_calls: bool = True
    has_definitions: bool = True
    #: The variables that turn thinking on.
    switches: tuple[tuple[str, Any], ...] = (("enable_thinking", True), ("thinking", True))

    def run(
        self, messages: list[Message], tools: list[Any] | None, thinking: bool, **variables: Any
    ) -> str:
        # Templates written for llama.cpp may change lists, so they get copies.
        messages, tools = copy.deepcopy((messages, tools))
        if self.ids != "given":
            self._fit_ids(messages)
        for message in messages:
            reasoning = message.pop("reasoning", None)
            expected = self.always_reasons and message["role"] == "assistant"
            if self.reasoning_field and (reasoning or expected):
                message[self.reasoning_field] = reasoning.text if reasoning else ""
            if self.reasoning_field and reasoning and reasoning.closing.endswith("> "):
                message["content"] = " " + message["content"]  # As if the template had split them.
            if PARTS in message:
                message["content"] = _Parts(_divided(message["content"], message.pop(PARTS)))
            elif self.in_parts:
                words = message["content"]
                message["content"] = _Parts([{"type": "text", "text": words}] if words else [])
            for call in message.get("tool_calls", ()):
                arguments = call["function"]["arguments"]
                if self.serialized and not isinstance(arguments, str):
                    call["function"]["arguments"] = to_json(arguments)
        switches = dict(self.switches) if thinking else {}
        if "functions" in self.program.source:  # FireFunction's name for the tools.
            variables["functions"] = to_json(tools, indent=2) if tools else ""
        return self.program.run(messages=messages, tools=tools, **switches, **variables)

    def trial(self, messages: list[Message], tools: list[Any] | None = None) -> list[str]:
        """What the template drops of a conversation, which is everything if it rejects it."""
        marked = Marked(messages, tools or [])
        text = self.attempt(marked.messages, marked.tools, bool(marked.thoughts))
        return marked.dropped_and_repeated(text)[0]

    def attempt(self, messages: list[Message], tools: list[Any], thinking: bool) -> str:
        """The text, which is empty if the template rejects the conversation."""
        for given in tool_variants(tools):
            with contextlib.suppress(RejectedError):
                return self.run(messages, given, thinking)
        return ""

    def reads_parts(self, message: Message) -> bool:
        """Whether the keys that a message's parts have of their own change the template's text."""
        bare = [{key: part[key] for key in PART_KEYS} for part in message[PARTS]]

        def text(turn: Message) -> str:
            by_role = {"system": [turn, _QUESTION], "user": [turn]}
            return self.attempt(by_role.get(turn["role"], [_QUESTION, turn]), [], False)

        return text(message) != text(message | {PARTS: bare})

    def _fit_ids(self, messages: list[Message]) -> None:
        changed: dict[str, str] = {}
        numbers = itertools.count()
        for message in messages:
            for call, number in zip(message.get("tool_calls", ()), numbers, strict=False):
                old = call["id"]
                if self.ids == "named":
                    call["id"] = f"functions.{call['function']['name']}:{number}"
                elif not (len(old) == 9 and old.isalnum()):
                    call["id"] = f"call{number + 1:05}"
                changed[old] = call["id"]
            if message.get("tool_call_id") in changed:
                message["tool_call_id"] = changed[message["tool_call_id"]]


@lru_cache(maxsize=8)
def learn(source: str, token_names: tuple[tuple[str, str], ...]) -> Dialect:
    """Each choice is the first among those with which the template drops the least."""
    program = Program(source, dict(token_names))
    shapes = itertools.product([False, True], [None, REASONING_FIELDS[0]])
    choices = (Dialect(program, in_parts, field, bool(field)) for in_parts, field in shapes)
    dialect = min(choices, key=lambda each: len(each.trial([_QUESTION, _ANSWER])))
    using = [_QUESTION, _CALLING, _RESULT, _ANSWER]
    calls = itertools.product([False, True], ["given", "nine", "named"])
    choices = (replace(dialect, serialized=serialized, ids=ids) for serialized, ids in calls)
    dialect = min(choices, key=lambda each: len(each.trial(using, _TOOLS)))
    dialect = replace(
        dialect,
        has_calls=CALLS not in dialect.trial(using[:2], _TOOLS),
        has_definitions=DEFINITIONS not in dialect.trial([_QUESTION, _ANSWER], _TOOLS),
    )
    for field, last in itertools.product(REASONING_FIELDS, (_ANSWER, _CALLING)):
        thinking = replace(dialect, reasoning_field=field)
        if REASONING not in thinking.trial([_QUESTION, last | {"reasoning": Reasoning("Hm.")}]):
            return _with_effort(thinking)
    return dialect


def _with_effort(dialect: Dialect) -> Dialect:
    """Some templates tell the model not to think, unless they are given an effort."""
    harder = replace(dialect, switches=(*dialect.switches, ("reasoning_effort", "high")))
    texts = [each.attempt([_QUESTION], [], True) for each in (dialect, harder)]
    return harder if texts[1] and "no_think" in texts[0] and texts[0] != texts[1] else dialect


@lru_cache(maxsize=16)
def preamble(dialect: Dialect, thinking: bool) -> str:
    """All that the template writes before the user's first turn begins."""
    marked = Marked([_QUESTION, _ANSWER, _QUESTION], []).messages
    *first, after_user = MARK.split(dialect.attempt(marked[:1], [], thinking))
    after_answer = MARK.split(dialect.attempt(marked[:2], [], thinking))[-1]
    stretches = MARK.split(dialect.attempt(marked, [], thinking))
    if not first or len(stretches) < 3:
        return ""
    # The user's two turns open alike. The turns before them may end alike too, so that comes off.
    opening = shared_start(first[0][::-1], stretches[-3][::-1])[::-1]
    opening = opening.removeprefix(after_answer).removeprefix(after_user)
    return first[0].removesuffix(re.sub(r"^[^<\[]*[>\]]\s*", "", opening))


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def tool_variants(tools: list[Any]) -> list[list[Any] | None]:
    """The ways to give `tools`, of which a template may reject the first."""
    if not tools:
        return [None, []]
    filled = [tool | {"function": _filled(tool["function"])} for tool in tools]
    return [tools] if filled == tools else [tools, filled]


def _filled(function: Mapping[str, Any]) -> dict[str, Any]:
    """With all that JSON Schema leaves optional, and some templates take for granted."""
    schema = function.get("parameters") or {}
    listed = (schema.get("properties") or {}) if isinstance(schema, dict) else None
    if isinstance(listed, dict):
        usual = {"type": "string", "description": ""}
        listed = {n: usual | each if isinstance(each, dict) else each for n, each in listed.items()}
        schema = {"type": "object", "required": [], **schema, "properties": listed}
    return {**function, "description": function.get("description") or "", "parameters": schema}


def _divided(content: str, parts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """`parts` with the words of `content`, which has been marked since they were joined."""
    for part in parts[:-1]:
        end = len(part["text"].replace(GUARD, ""))
        for inserted in _INSERTED.finditer(content):
            if inserted.start() < end:
                end += len(inserted.group())
        yield part | {"text": content[:end]}
        content = content[end:]
    yield parts[-1] | {"text": content}


class _Parts(list[dict[str, Any]]):
    """A content as a list of parts. Where a template prints it whole, it is its text."""

    def __str__(self) -> str:
        return "".join(part["text"] for part in self)

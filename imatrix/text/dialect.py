"""The shape in which one template wants its conversations, learnt by giving it small ones."""

import contextlib
import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from imatrix.text.conversations import PART_KEYS, PARTS, REASONING_FIELDS, Message, Reasoning
from imatrix.text.jinja import Program, RejectedError
from imatrix.text.marks import CALLS, DEFINITIONS, GUARD, MARK, REASONING, Marked
from imatrix.text.serialized import to_json

QUESTION: Message = {"role": "user", "content": "Why?"}
ANSWER: Message = {"role": "assistant", "content": "Because."}
_FUNCTION = {"name": "find", "arguments": {"word": "why"}}
_CALL = {"id": "call_0123456789abcdef", "type": "function", "function": _FUNCTION}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "None.", "tool_call_id": _CALL["id"], "name": "find"}
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "Any"}}}
_TOOL = {"name": "find", "description": "Finds.", "parameters": _SCHEMA | {"required": ["word"]}}
_INSERTED = re.compile(f"{MARK.pattern}|{GUARD}")
_TOOLS = [{"type": "function", "function": _TOOL}]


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
            for call in message.get("tool_calls", ()) if self.serialized else ():
                if not isinstance(arguments := call["function"]["arguments"], str):
                    call["function"]["arguments"] = to_json(arguments)
        switches = dict(self.switches) if thinking else {}
        if "functions" in self.program.source:  # FireFunction's name for the tools.
            variables["functions"] = to_json(tools, indent=2) if tools else ""
        return self.program.run(messages=messages, tools=tools, **switches, **variables)

    def trial(self, messages: list[Message], tools: list[Any] | None = None) -> list[str]:
        """What the template drops of a conversation, which is everything if it rejects it."""
        marked = Marked(messages, tools or [])
        return marked.faults(self.attempt(marked.messages, marked.tools, bool(marked.thoughts)))[0]

    def attempt(self, messages: list[Message], tools: list[Any], thinking: bool) -> str:
        """The text, which is empty if the template rejects the conversation."""
        for given in definitions(tools):
            with contextlib.suppress(RejectedError):
                return self.run(messages, given, thinking)
        return ""

    def reads_parts(self, message: Message) -> bool:
        """Whether the keys that a message's parts have of their own change the template's text."""
        bare = [{key: part[key] for key in PART_KEYS} for part in message[PARTS]]

        def text(turn: Message) -> str:
            turns = {"system": [turn, QUESTION], "user": [turn]}.get(turn["role"], [QUESTION, turn])
            return self.attempt(turns, [], False)

        return text(message) != text(message | {PARTS: bare})

    def _fit_ids(self, messages: list[Message]) -> None:
        changed: dict[str, str] = {}
        numbers = itertools.count()
        for message in messages if self.ids != "given" else ():
            for call, number in zip(message.get("tool_calls", ()), numbers, strict=False):
                old = call["id"]
                if self.ids == "named":
                    call["id"] = f"functions.{call['function']['name']}:{number}"
                elif not (len(old) == 9 and old.isalnum()):
                    call["id"] = f"call{number + 1:05}"
                changed[old] = call["id"]
            if message.get("tool_call_id") in changed:
                message["tool_call_id"] = changed[message["tool_call_id"]]


def learn(program: Program) -> Dialect:
    """Each choice is the first among those with which the template drops the least."""

    def best(
        choices: Iterator[Dialect], *conversations: list[Message], tools: Any = None
    ) -> Dialect:
        return min(choices, key=lambda d: sum(len(d.trial(c, tools)) for c in conversations))

    dialect = best(
        (
            Dialect(program, in_parts, REASONING_FIELDS[0] if always else None, always)
            for in_parts, always in itertools.product([False, True], repeat=2)
        ),
        [QUESTION, ANSWER],
    )
    using = [QUESTION, _CALLING, _RESULT, ANSWER]
    shapes = itertools.product([False, True], ["given", "nine", "named"])
    dialect = best((replace(dialect, serialized=s, ids=i) for s, i in shapes), using, tools=_TOOLS)
    dialect = replace(
        dialect,
        has_calls=CALLS not in dialect.trial(using[:2], _TOOLS),
        has_definitions=DEFINITIONS not in dialect.trial([QUESTION, ANSWER], _TOOLS),
    )
    for field, last in itertools.product(REASONING_FIELDS, (ANSWER, _CALLING)):
        thinking = replace(dialect, reasoning_field=field)
        if REASONING not in thinking.trial([QUESTION, last | {"reasoning": Reasoning("Hm.")}]):
            return _with_effort(thinking)
    return dialect


def _with_effort(dialect: Dialect) -> Dialect:
    """Some templates tell the model not to think, unless they are given an effort."""
    harder = replace(dialect, switches=(*dialect.switches, ("reasoning_effort", "high")))
    texts = [each.attempt([QUESTION], [], True) for each in (dialect, harder)]
    return harder if texts[1] and "no_think" in texts[0] and texts[0] != texts[1] else dialect


def definitions(tools: list[Any]) -> list[list[Any] | None]:
    """The ways to give `tools`, of which a template may reject the first."""
    if not tools:
        return [None, []]
    filled = [tool | {"function": _filled(tool["function"])} for tool in tools]
    return [tools] if filled == tools else [tools, filled]


def _filled(function: Mapping[str, Any]) -> dict[str, Any]:
    """With all that JSON Schema leaves optional, and some templates take for granted."""
    schema = function.get("parameters") or {}
    if isinstance(schema, dict) and isinstance(listed := schema.get("properties") or {}, dict):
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

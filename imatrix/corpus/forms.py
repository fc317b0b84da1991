"""Other ways to put a conversation, for a template that rejects it or cuts it short."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from imatrix.corpus.conversations import Message, in_words, to_json

USUAL_ROLES = ("system", "user", "assistant")


class Form(NamedTuple):
    """What a template is given."""

    #: Whether each content becomes a list of parts.
    in_parts: bool
    tools: list[Any] | None
    messages: list[Message]


def forms(messages: list[Message], tools: list[Any]) -> Iterator[Form]:
    """The shapes in which templates expect the same conversation, the most common first."""
    serialized = _with_serialized_arguments(messages)
    choices = [messages] if serialized == messages else [messages, serialized]
    definitions: list[list[Any] | None] = [tools] if tools else [None, []]
    return itertools.starmap(Form, itertools.product([False, True], definitions, choices))


def rewordings(messages: list[Message]) -> Iterator[tuple[list[Message], list[str]]]:
    """The messages, then ever greater changes, each with what a template that needs it lacks."""
    tried = []
    for (first, lack), (second, other) in itertools.product(_FOR_SYSTEM, _FOR_TOOLS):
        if (changed := second(first(messages))) not in tried:
            tried.append(changed)
            yield changed, list(filter(None, [lack, other]))


def _with_serialized_arguments(messages: list[Message]) -> list[Message]:
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            if not isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = to_json(arguments)
    return messages


def _with_words_before_calls(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            result.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        result.append(message)
    return result


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    return [
        {"role": m["role"], "content": in_words(m)} if "tool_calls" in m else m for m in messages
    ]


def _with_usual_roles(messages: list[Message]) -> list[Message]:
    return _as_user(_with_calls_as_text(messages), lambda role: role not in USUAL_ROLES)


def _without_system(messages: list[Message]) -> list[Message]:
    return _as_user(messages, lambda role: role == "system")


def _as_user(messages: list[Message], replaced: Callable[[str], bool]) -> list[Message]:
    """Those speakers become the user, in one message, since many templates insist on turns."""
    result: list[Message] = []
    joining = False
    for message in messages:
        if changed := replaced(message["role"]):
            message = {"role": "user", "content": message["content"]}
        if (changed or joining) and result and result[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{result.pop()['content']}\n{message['content']}"}
        result.append(message)
        joining = changed
    return result


_Changes = list[tuple[Callable[[list[Message]], list[Message]], str]]
_FOR_SYSTEM: _Changes = [
    (list, ""),
    (_without_system, "place for such system messages, so the user says their words"),
]
_FOR_TOOLS: _Changes = [
    (list, ""),
    (_with_words_before_calls, "place for words beside a tool call, so they are said before it"),
    (_with_calls_as_text, "form for tool calls like these, so the assistant says them, as JSON"),
    (_with_usual_roles, "role for tools or other speakers here, so the user says their words"),
]

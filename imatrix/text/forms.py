"""Other ways to put a conversation, for a template that rejects it or cuts it short."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from imatrix.text.conversations import Message, in_words
from imatrix.text.marks import USUAL_ROLES
from imatrix.text.serialized import to_json


class Wording(NamedTuple):
    messages: list[Message]
    tools: list[Any]
    #: What a template that needs this wording lacks, and what is done about it.
    lacks: tuple[str, ...] = ()


def rewordings(given: Wording, has_calls: bool, has_definitions: bool) -> Iterator[Wording]:
    """The conversation, then ever greater changes. Those that cannot suffice are passed over."""
    tried = []
    for for_tools in _FOR_TOOLS if has_calls else _FOR_TOOLS[-2:]:
        for defined in [given, _defined_in_words(given)][not has_definitions :]:
            for changes in itertools.product([(), (_AS_USER,)], [(), (_IN_TURNS,)]):
                wording = defined
                for change, lack in itertools.chain(for_tools, *changes):
                    if (messages := change(wording.messages)) != wording.messages:
                        wording = Wording(messages, wording.tools, (*wording.lacks, lack))
                if wording[:2] not in tried:
                    tried.append(wording[:2])
                    yield wording


def _defined_in_words(given: Wording) -> Wording:
    if not given.tools:
        return given
    messages = list(given.messages)
    words = "\n".join(["Tools:", *(to_json(tool["function"]) for tool in given.tools)])
    system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
    messages.insert(0, {"role": "system", "content": f"{system}\n\n{words}".lstrip()})
    return Wording(
        messages, [], ("form for such tool definitions, so the system gives them as JSON",)
    )


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each call in a message of its own, followed by its result."""
    result, rest = [], list(messages)
    while rest:
        message = rest.pop(0)
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        for call in calls:
            result.append(message | {"tool_calls": [call]})
            message = {"role": message["role"], "content": ""}
            answers = itertools.takewhile(lambda m: m["role"] == "tool", rest)
            for answer in [m for m in answers if m.get("tool_call_id") == call["id"]][:1]:
                rest.remove(answer)
                result.append(answer)
    return result


def _with_words_before_calls(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            result.append(_without_calls(message))
            message = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        result.append(message)
    return result


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    return [_without_calls(m) | {"content": in_words(m)} for m in messages]


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _with_usual_roles(messages: list[Message]) -> list[Message]:
    return _as_user(messages, lambda role: role not in USUAL_ROLES)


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


def _in_turns(messages: list[Message]) -> list[Message]:
    """The user comes first, if only with no words, and nobody speaks twice in a row."""
    result: list[Message] = []
    for message in messages:
        role, last = message["role"], result[-1] if result else {"role": "system"}
        if role == "assistant" and last["role"] == "system":
            result.append({"role": "user", "content": ""})
        elif result and role == last["role"] and role in USUAL_ROLES and "tool_calls" not in last:
            message = _joined(result.pop(), message)
        result.append(message)
    return result


def _joined(first: Message, second: Message) -> Message:
    both = first | second
    both["content"] = "\n\n".join(filter(None, [first["content"], second["content"]]))
    if "reasoning" in first and "reasoning" in second:
        text = f"{first['reasoning'].text}\n\n{second['reasoning'].text}"
        both["reasoning"] = first["reasoning"]._replace(text=text)
    return both


_Change = tuple[Callable[[list[Message]], list[Message]], str]
_AS_USER: _Change = _without_system, "place for such system messages, so the user says their words"
_IN_TURNS: _Change = _in_turns, "place for roles in this order, so they are made to take turns"
_SINGLE = _one_call_at_a_time, "form for several tool calls at once, so they are made one by one"
_BEFORE = _with_words_before_calls, "place for words beside a tool call, so they are said before it"
_TEXT = _with_calls_as_text, "form for tool calls like these, so the assistant says them, as JSON"
_ROLES = _with_usual_roles, "role for tools or other speakers here, so the user says their words"
_FOR_TOOLS: list[tuple[_Change, ...]] = [
    (),
    (_SINGLE,),
    (_BEFORE,),
    (_SINGLE, _BEFORE),
    (_TEXT,),
    (_TEXT, _ROLES),
]

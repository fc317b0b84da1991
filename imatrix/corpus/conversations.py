"""OpenAI and ShareGPT conversations -> the one form that chat templates expect."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from imatrix.errors import TextError

Message = dict[str, Any]

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
}


@dataclass(frozen=True)
class Conversation:
    """Each message has a `role` and a string `content`; each tool call an `id` and a `function`."""

    messages: list[Message]
    tools: list[Any]
    place: str

    def plain(self) -> str:
        """The conversation as a script, for a model that has no form of its own for it."""
        lines = [f"Tools: {to_json(self.tools)}"] if self.tools else []
        lines += [f"{m['role'].capitalize()}: {in_words(m)}" for m in self.messages]
        return "\n\n".join(lines) + "\n\n"


def in_words(message: Message) -> str:
    """Its content, and a line of JSON for each tool call."""
    calls = [to_json(call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    def plain(odd: Any) -> Any:  # Jinja's `map` gives a generator, whose str is its address.
        return list(odd) if isinstance(odd, Iterator) else str(odd)

    return json.dumps(value, ensure_ascii=ensure_ascii, default=plain, **layout)


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and isinstance(value[0], Mapping)
        and any(key in value[0] for key in ("role", "from"))
        and any(key in value[0] for key in ("content", "value", "tool_calls"))
    )


def read_conversation(turns: Sequence[Any], record: Mapping[str, Any], place: str) -> Conversation:
    """`record` holds what may stand beside the turns: `tools` and `system`."""
    messages = [_message(turn, f"{place}, message {n}") for n, turn in enumerate(turns, 1)]
    system = record.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    _link_results(messages)
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in _objects(record.get("tools") or record.get("functions"), "tools", place)
    ]
    return Conversation(messages, tools, place)


def _message(turn: Any, place: str) -> Message:
    role = (turn.get("role") or turn.get("from")) if isinstance(turn, Mapping) else None
    if not isinstance(role, str):
        raise TextError(f'{place} has no "role" or "from"; add it, or remove the message.')
    # Templates test `"tool_calls" in message`, and exports fill unused fields with null or [].
    message = {key: value for key, value in turn.items() if value is not None}
    content = message.pop("value", None) if "content" not in message else message["content"]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    role = role.strip().lower()
    if role == "function_call":
        calls, content = content, ""
    if not (calls or "content" in turn or "value" in turn):
        raise TextError(f'{place} has no "content" or "value"; add it, or remove the message.')
    message.pop("from", None)
    message.update(role=_ROLES.get(role, role), content=_content(content, place))
    if calls := _objects(calls, "tool calls", place):
        message["tool_calls"] = [_call(call, place) for call in calls]
    return message


def _content(content: Any, place: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not (isinstance(content, list) and all(map(_is_part, content))):
        return to_json(content)  # A tool's result, left unserialized.
    for part in content:
        if not isinstance(part.get("text"), str):
            raise TextError(
                f"{place} has a part of type {part['type']}, and only text can be used; "
                "remove that part."
            )
    return "".join(part["text"] for part in content)


def _is_part(value: Any) -> bool:
    """A part keeps its payload under "text", or under the name of its type or medium."""
    return (
        isinstance(value, Mapping)
        and isinstance(kind := value.get("type"), str)
        and (kind in value or kind.endswith(("text", "image", "audio", "video")))
    )


def _call(call: Mapping[str, Any], place: str) -> dict[str, Any]:
    function = call.get("function") or call
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise TextError(f'{place} has a tool call without a "name"; add it, or remove the call.')
    arguments = parsed(function.get("arguments") or {})
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _link_results(messages: list[Message]) -> None:
    """Supply the ids and names that many templates need and ShareGPT lacks."""
    waiting: list[dict[str, Any]] = []
    number = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                number += 1
                call["id"] = call["id"] or f"call{number:05}"  # Some insist on nine characters.
        elif message["role"] == "tool" and waiting:
            call = next((c for c in waiting if c["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _objects(value: Any, what: str, place: str) -> list[Any]:
    """One object or a list of them, possibly serialized."""
    value = parsed(value) or []
    objects = [parsed(item) for item in value] if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, Mapping) for item in objects):
        raise TextError(f"{place}: the {what} are not JSON objects; mend or remove them.")
    return objects


def parsed(value: Any) -> Any:
    """What a string holds as JSON, if it does. Datasets serialize what has no fixed shape."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value

"""Records whose columns are the turns of a conversation, such as a question and an answer."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from imatrix.text.chat import tools
from imatrix.text.chat.conversations import (
    REASONING_FIELDS,
    SYSTEM_FIELDS,
    Conversation,
    Message,
    is_conversation,
    read_conversation,
)
from imatrix.text.chat.serialized import parsed, to_json
from imatrix.text.clips import Clips
from imatrix.text.faults import RecordError

#: For each role, the columns that fill it.
Layout = dict[str, list[str]]

_ANSWERS = ("chosen", "output", "response", "completion", "solution", "answer", "answers")
# Of each role's names, the first that holds anything is read.
_KNOWN = {
    "system": SYSTEM_FIELDS,
    "tools": ("tools", "functions"),
    "history": ("history",),
    "user": ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user"),
    "reasoning": (*REASONING_FIELDS, "rationale", "complex_cot"),
    "assistant": (*_ANSWERS, "targets", "assistant"),
}
_MATERIAL = ("input", "context")  # What an instruction or a question is about.
_SCRIPTS = ("chat", "chosen")
_SPEAKER = re.compile(r"(?:\A\s*|\n)(SYSTEM|USER|ASSISTANT|FUNCTION RESPONSE|Human|Assistant): ?")
_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)


def layout(record: Mapping[Any, Any], named: Iterable[tuple[str, str]] = ()) -> Layout | None:
    """By the (role, column) pairs in `named`, and the known names for the other roles."""
    found: Layout = {}
    for role, column in named:
        found.setdefault(role, []).append(column)
    taken = {column for columns in found.values() for column in columns}
    keys = {str(key).strip().lower(): key for key in record if key not in taken}
    for role, names in _KNOWN.items():
        present = [keys[name] for name in names if name in keys]
        if present and role not in found:
            found[role] = [next((key for key in present if _filled(record[key])), present[0])]
            if role == "user":
                found[role] += [
                    keys[n] for n in _MATERIAL if n in keys and keys[n] not in found[role]
                ]
    for key in filter(None, map(keys.get, _SCRIPTS)):
        if "user" not in found and isinstance(record[key], str) and _SPEAKER.match(record[key]):
            return found | {"script": [key], "assistant": []}
    return found if taken or {"user", "assistant"} <= found.keys() else None


def conversation(
    record: Mapping[Any, Any], columns: Layout, place: str, clips: Clips | None = None
) -> Conversation | None:
    """None if its turns are all blank."""
    values = {
        role: [record[key] for key in keys if _filled(record.get(key))]
        for role, keys in columns.items()
    }
    beside: dict[str, Any] = {"system": _joined(values.get("system", []))}
    beside["tools"] = next(iter(values.get("tools", ())), None)
    turns = [turn for pairs in values.get("history", ()) for turn in _history(pairs)]
    for script in values.get("script", ()):
        beside |= _functions(beside["system"].removeprefix("SYSTEM: "))
        turns += _script(script, place)
    turns += _turns("user", values.get("user", []))
    answer = _turns("assistant", values.get("assistant", []))
    if thought := _joined(values.get("reasoning", [])):
        last = answer.pop() if answer else {"role": "assistant", "content": ""}
        answer.append({**last, "reasoning_content": thought} if isinstance(last, Mapping) else last)
    # A chosen answer often repeats the conversation that leads to it.
    turns = answer if len(answer) > 1 and _speaker(answer[0]) != "assistant" else turns + answer
    if not turns:
        return None
    return replace(read_conversation(turns, beside, place, clips), assembled=True)


def captioned(caption: str, place: str, clips: Clips) -> Conversation:
    """A text beside images or sounds is what the assistant says of them."""
    turns = [{"role": "user", "content": ""}, {"role": "assistant", "content": caption}]
    return replace(read_conversation(turns, {}, place, clips), assembled=True)


def with_chosen(turns: Any, record: Mapping[Any, Any]) -> Any:
    """The messages of a record of preferences, followed by its `chosen` answer."""
    if _speaker(turns[-1]) == "assistant" or not _filled(record.get("chosen")):
        return turns
    answer = _turns("assistant", [record["chosen"]])
    return [*turns, *answer] if _speaker(answer[0]) == "assistant" else answer


def _turns(role: str, values: list[Any]) -> list[Any]:
    if len(values) == 1:
        given = parsed(values[0])
        for turns in (given, [given]):
            if is_conversation(turns):
                return list(turns)
        if role == "assistant" and (calls := tools.calls(given)):
            return [{"role": role, "tool_calls": calls}]
    elif values and is_conversation(values[0]):
        return [*values[0], *_turns(role, values[1:])]
    return [{"role": role, "content": _joined(values)}] if values else []


def _speaker(turn: Any) -> str:
    role = str(turn.get("role") or turn.get("from")) if isinstance(turn, Mapping) else ""
    return "assistant" if role.lower() in ("assistant", "gpt", "function_call", "model") else role


def _joined(values: list[Any]) -> str:
    return "\n\n".join(map(_words, values))


def _words(value: Any) -> str:
    """Of several accepted answers, which SQuAD keeps under "text", the first."""
    if isinstance(value, Mapping) and "text" in value:
        value = value["text"] or ""
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]
    return value if isinstance(value, str) else to_json(value)


def _filled(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)
    if isinstance(value, str):
        return bool(value.strip())
    return bool(value) if isinstance(value, list | Mapping) else value is not None


def _history(pairs: Any) -> list[Any]:
    pairs = parsed(pairs)
    if is_conversation(pairs):
        return list(pairs)
    if not isinstance(pairs, list):
        return []
    return [
        {"role": role, "content": words}
        for pair in pairs
        if isinstance(pair, list | tuple)
        for role, words in zip(("user", "assistant"), pair, strict=False)
    ]


def _functions(system: str) -> dict[str, Any]:
    """A script's system message ends with its functions."""
    words, brace, rest = system.partition("{")
    if brace and (defined := tools.definitions(brace + rest)):
        return {"system": words.rstrip(), "tools": defined}
    return {"system": system.strip()}


def _script(text: str, place: str) -> list[Message]:
    """A whole conversation in one string, where each turn starts a line with its speaker."""
    turns: list[Message] = []
    _, *parts = _SPEAKER.split(text)
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        words = said.strip().removesuffix("<|endoftext|>").rstrip()
        turn: Message = {"role": speaker.replace(" ", "_"), "content": words}
        if speaker == "ASSISTANT" and "<functioncall>" in words:
            before, _, call = map(str.strip, words.partition("<functioncall>"))
            quoted = _CALL.fullmatch(call)  # Its arguments are JSON in single quotes.
            calls = tools.calls({"name": quoted[1], "arguments": quoted[2]} if quoted else call)
            if not calls:
                raise RecordError(
                    place, "has a <functioncall> that is no JSON", "mend or remove it"
                )
            turn |= {"content": before, "tool_calls": calls}
        turns.append(turn)
    return turns

"""OpenAI's, Anthropic's and ShareGPT's conversations in one form, close to OpenAI's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from imatrix.media import Projection
from imatrix.text.chat import tools
from imatrix.text.chat.serialized import objects, to_json
from imatrix.text.clips import Clip, Clips, is_clip
from imatrix.text.faults import RecordError

Message = dict[str, Any]

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
#: Where a message keeps those of its parts that are text, if any has keys of its own.
PARTS = "content parts"
PART_KEYS = ("type", "text")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ASSISTANTS = ("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call")
_ROLES = {"human": "user", "function": "tool", "function_response": "tool", "observation": "tool"}
_ROLES |= dict.fromkeys(_ASSISTANTS, "assistant")
_BLOCKS = ("thinking", "reasoning", "redacted_thinking", "tool_use", "tool_result", "document")
_TAGS = [("<think>", "</think>"), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]")]
_TAGS += [("<|begin_of_thought|>", "<|end_of_thought|>")]


class Reasoning(NamedTuple):
    """What the assistant thought, and what the record had around it, blanks included."""

    text: str
    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"

    def spelled(self) -> str:
        return self.opening + self.text + self.closing


@dataclass(frozen=True)
class Conversation:
    """Each message has a `role` and a string `content`, and may have a `Reasoning` as `reasoning`.

    Each tool call has an `id` and a `function`.
    """

    messages: list[Message]
    tools: list[Any]
    place: str
    #: What was left out of the record, such as an image.
    loss: RecordError | None = None
    #: Whether it was put together from columns, which a model without a template can read too.
    assembled: bool = False
    #: Its images and sounds, by the numbers of their markers in its messages.
    clips: Sequence[Clip] = ()

    def plain(self) -> str:
        """The conversation as a script, for a model that has no form of its own for it."""
        lines = [f"Tools: {to_json(self.tools)}"] if self.tools else []
        for message in self.messages:
            thought = message["reasoning"].spelled() if "reasoning" in message else ""
            lines.append(f"{message['role'].capitalize()}: {thought}{in_words(message)}")
        return "\n\n".join(lines) + "\n\n"


class Rendered(NamedTuple):
    """A document that is ready to be tokenized, and what became of it on the way."""

    text: str | Iterator[str]
    templated: bool = False
    #: What the template needed changed, and what it still drops, as ends of "the chat template".
    changes: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    #: What the template writes before a conversation without a system message.
    preamble: str = ""
    place: str = ""
    loss: RecordError | None = None
    #: One for each marker of a clip in the text.
    projections: Sequence[Projection] = ()


def in_words(message: Message) -> str:
    """Its content, and a line of JSON for each tool call."""
    calls = [to_json(call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and isinstance(value[0], Mapping)
        and any(key in value[0] for key in ("role", "from"))
        and any(key in value[0] for key in ("content", "value", "tool_calls"))
    )


def read_conversation(
    turns: Sequence[Any], record: Mapping[str, Any], place: str, clips: Clips | None = None
) -> Conversation:
    """`record` holds what may stand beside the turns: `tools` and `system`.

    Without `clips`, images and sounds are lost.
    """
    reader = _Reader(place, clips)
    try:
        messages = [m for n, turn in enumerate(turns, 1) for m in reader.messages(turn, n)]
    except RecursionError:
        raise RecordError(place, "is nested too deeply", "remove it") from None
    if reader.loss and not any(in_words(message).strip() for message in messages):
        raise RecordError(reader.loss.place, reader.loss.cause, reader.loss.remedy)
    system = next(filter(None, map(record.get, SYSTEM_FIELDS)), None)
    if system and isinstance(system, str | list):
        words = reader.content(system, {})
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": words})
        elif words.strip() not in messages[0]["content"]:
            messages[0]["content"] = f"{words}\n\n{messages[0]['content']}"
    _link_results(messages)
    defined = tools.definitions(record.get("tools") or record.get("functions"))
    if defined is None:
        raise RecordError(place, "has tools that are not JSON objects", "mend or remove them")
    messages, defined = _defined_once(messages, defined)
    if clips:
        clips.place_rest(messages, place)
    return Conversation(messages, defined, place, reader.loss, clips=clips.found if clips else ())


class _Reader:
    """Reads the turns of one record."""

    def __init__(self, place: str, clips: Clips | None) -> None:
        self._clips = clips
        self._record = self._place = place
        self._calling = False
        self.loss: RecordError | None = None

    def messages(self, turn: Any, number: int) -> Iterator[Message]:
        """One, except that each result of a tool gets its own."""
        self._place = f"{self._record}, message {number}"
        role = (turn.get("role") or turn.get("from")) if isinstance(turn, Mapping) else None
        if not isinstance(role, str):
            raise self._error('has no "role" or "from"', "add it, or remove the message")
        role = role.strip().lower().replace("-", "_")
        # Templates test `"tool_calls" in message`, and exports fill unused fields with null or [].
        message = {key: value for key, value in turn.items() if value is not None}
        content = message.pop("value", None) if "content" not in message else message["content"]
        calls = message.pop("tool_calls", None) or message.pop("function_call", None)
        thoughts = [message.pop(field, None) for field in REASONING_FIELDS]
        if role == "function_call":
            calls = content
            content = ""
        if not (calls or any(thoughts) or "content" in turn or "value" in turn):
            raise self._error('has no "content" or "value"', "add it, or remove the message")
        given = objects(calls)
        if given is None:
            raise self._error("has tool calls that are not JSON objects", "mend or remove them")
        found: dict[str, list[Any]] = {"tool_use": given, "tool_result": []}
        found["thinking"] = [text for text in thoughts if isinstance(text, str)]
        message.pop("from", None)
        message.update(role=_ROLES.get(role, role), content=self.content(content, found))
        if any(part.keys() - PART_KEYS for part in found.get("text", ())):
            message[PARTS] = found["text"]
        if message["role"] == "assistant":
            self._finish_answer(message, found["thinking"], found["tool_use"])
        elif message["role"] == "tool" or self._calling:
            results = tools.tagged_results(message["content"])
            found["tool_result"] += [message | {"role": "tool", "content": r} for r in results]
            message["content"] = "" if results else message["content"]
        yield from found["tool_result"]
        if message["content"] or not found["tool_result"]:
            yield message

    def content(self, content: Any, found: dict[str, list[Any]]) -> str:
        """Its words. Its parts are added to `found`, by their type."""
        if content is None or isinstance(content, str):
            return content or ""
        if not (isinstance(content, list) and all(map(_is_part, content))):
            return to_json(content)  # A tool's result, left unserialized.
        words = []
        for part in content:
            kind = part["type"]
            if kind in ("thinking", "reasoning"):
                thought = self.content(part.get(kind) or part.get("text"), {})
                found.setdefault("thinking", []).append(thought)
            elif kind == "tool_use":
                found.setdefault(kind, []).append(part)
            elif kind == "tool_result":
                result = {"role": "tool", "content": self.content(part.get("content"), {})}
                link = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
                found.setdefault(kind, []).append(result | link)
            elif isinstance(part.get("text"), str):
                words.append(part["text"])
                filled = {key: value for key, value in part.items() if value is not None}
                found.setdefault("text", []).append(filled)
            elif self._clips and is_clip(part):
                words.append(self._clips.of_part(part, self._place))
            elif kind != "redacted_thinking":  # That is a cipher, which no model wrote.
                self.loss = self.loss or self._lost(part)
        return "".join(words)

    def _lost(self, part: Mapping[str, Any]) -> RecordError:
        cause = f"has a part of type {part['type'][:40]}"
        if is_clip(part):
            remedy = "give --mmproj the model's projector, or remove that part"
            return self._error(f"{cause}, and only text can be used", remedy)
        return self._error(f"{cause}, which cannot be used", "remove that part")

    def _finish_answer(self, message: Message, thoughts: list[str], calls: list[Any]) -> None:
        reasoning, message["content"] = _without_reasoning(message["content"])
        thoughts = [text for text in dict.fromkeys(t.strip("\n") for t in thoughts) if text.strip()]
        if reasoning and reasoning.text.strip() not in map(str.strip, thoughts):
            message["reasoning"] = reasoning._replace(text="\n\n".join([*thoughts, reasoning.text]))
        elif thoughts:
            message["reasoning"] = Reasoning("\n\n".join(thoughts))
        made = [tools.call(call) for call in calls]
        if None in made:
            raise self._error('has a tool call without a "name"', "add it, or remove the call")
        message["content"], tagged = tools.tagged_calls(message["content"])
        known = [call["function"] for call in made if call]
        made += [call for call in tagged if call["function"] not in known]
        if made:
            message["tool_calls"] = made
        self._calling = bool(made)

    def _error(self, cause: str, remedy: str) -> RecordError:
        return RecordError(self._place, cause, remedy)


def _without_reasoning(content: str) -> tuple[Reasoning | None, str]:
    """The reasoning with which an answer starts, and the rest."""
    start = content.lstrip()
    opening, closing = next((tags for tags in _TAGS if start.startswith(tags[0])), ("", "</think>"))
    inside, closed, rest = start[len(opening) :].partition(closing)
    # Where the prompt ended in <think>, a model's answer has only the closing tag.
    bare = not opening and closed and "<think>" not in inside and re.match(r"\s*\n", rest)
    if not (inside.strip() and (opening or bare)):
        return None, content
    text = inside.strip("\n")
    answer = rest.lstrip()
    if bare:
        return Reasoning(text), answer
    before, _, after = inside.partition(text)
    return Reasoning(text, opening + before, after + closing + rest.removesuffix(answer)), answer


def _is_part(value: Any) -> bool:
    """A part keeps its payload under "text", or under the name of its type or medium."""
    return (
        isinstance(value, Mapping)
        and isinstance(kind := value.get("type"), str)
        and (kind in value or kind in _BLOCKS or kind.endswith(("text", "image", "audio", "video")))
    )


def _defined_once(messages: list[Message], defined: list[Any]) -> tuple[list[Message], list[Any]]:
    """Takes definitions out of the system message, since the template will write them."""
    system = messages[0]
    if system["role"] not in ("system", "developer"):
        return messages, defined
    system["content"], tagged = tools.tagged_definitions(system["content"])

    def described(function: Mapping[str, Any]) -> bool:  # In a way that cannot be taken out.
        words = [str(function.get(key) or "") for key in ("name", "description")]
        return all(len(word) > 3 and word in system["content"] for word in words)

    names = [tool["function"].get("name") for tool in defined]
    defined = defined + [tool for tool in tagged if tool["function"].get("name") not in names]
    kept = messages[1:] if tagged and len(messages) > 1 and not system["content"] else messages
    return kept, [tool for tool in defined if not described(tool["function"])]


def _link_results(messages: list[Message]) -> None:
    """Supply the ids and names that many templates need and ShareGPT lacks."""
    waiting: list[dict[str, Any]] = []
    number = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                number += 1
                call["id"] = str(call["id"] or f"call{number:05}")
        elif message["role"] == "tool" and waiting:
            call = next((c for c in waiting if c["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])

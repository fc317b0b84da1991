"""A conversation's text under a model's chat template, with every piece in it once."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from imatrix.errors import TextError
from imatrix.text.chat.conversations import PARTS, Conversation, Message, Rendered, in_words
from imatrix.text.chat.dialect import (
    Dialect,
    RejectedError,
    learn,
    preamble,
    shared_start,
    tool_variants,
)
from imatrix.text.chat.marks import (
    DEFINITIONS,
    EMPTY_THOUGHT,
    MARK,
    USUAL_ROLES,
    WORDS,
    Marked,
    restore_reasoning,
)
from imatrix.text.chat.serialized import to_json
from imatrix.text.faults import RecordError
from imatrix.text.tokenizer import GUARD

_REMEDY = "give another with --chat-template-file, or save such conversations as plain text"
_LONG_PREAMBLE = 300  # Characters.
_PREAMBLE_SHARE = 0.1


class Wording(NamedTuple):
    """One way to put a conversation. A template may reject the record's own, or cut it short."""

    messages: list[Message]
    tools: list[Any]
    #: What a template that needs this wording lacks, and what is done about it.
    lacks: tuple[str, ...] = ()


class ChatTemplate:
    """Serves one source."""

    def __init__(self, sources: Mapping[str, str], token_names: Mapping[str, str]) -> None:
        self._sources = sources
        self._token_names = token_names
        self._in_preambles = self._in_all = 0  # Characters.

    def render(self, conversation: Conversation, reword: bool = True) -> Rendered:
        """With `reword`, what the template has no form for goes into ordinary messages.

        A RecordError is this conversation's fault, and any other TextError the template's.
        """
        dialect = self._dialect(conversation)
        given = Wording([_prepared(m, dialect) for m in conversation.messages], conversation.tools)
        best = _best_wording(dialect, given, reword, conversation.place)
        return best._replace(
            dropped=tuple(dict.fromkeys(best.dropped)),
            preamble=preamble(dialect, any("reasoning" in message for message in given.messages)),
            place=conversation.place,
            loss=conversation.loss,
        )

    def rationed(self, text: str, preamble: str) -> str:
        """Leaves a long default system prompt in only while it is a small share of all the text."""
        shorter = self.shortened(text, preamble)
        if self._in_preambles > _PREAMBLE_SHARE * self._in_all:
            text = shorter
        self._in_preambles += len(text) - len(shorter)
        self._in_all += len(text)
        return text

    def shortened(self, text: str, preamble: str) -> str:
        """Without a long default system prompt."""
        if len(preamble) <= _LONG_PREAMBLE:
            return text
        bos = self._token_names.get("bos_token", "")
        start = len(bos) if preamble.startswith(bos) else 0
        end = len(shared_start(text, preamble))
        if end < len(preamble):  # The turn goes on with the record's own words, so it stays open.
            start = preamble.find("\n") + 1
            end = preamble.rfind("\n", 0, end) + 1
        return text[:start] + text[end:] if end - start > _LONG_PREAMBLE else text

    def _dialect(self, conversation: Conversation) -> Dialect:
        calls = any("tool_calls" in message for message in conversation.messages)
        source = self._sources.get("tool_use") if calls or conversation.tools else None
        source = source or self._sources.get("default")
        if not source:
            raise TextError(
                "the model has no chat template for this conversation; "
                "give one with --chat-template-file, or give plain text"
            )
        return learn(source, tuple(self._token_names.items()))


def _best_wording(dialect: Dialect, given: Wording, reword: bool, place: str) -> Rendered:
    """The first of those that drop the least."""
    wordings = _rewordings(given, dialect) if reword else [given]
    best = None
    causes = []
    for wording in wordings:
        for tools in tool_variants(wording.tools):
            try:
                attempt = _attempt(dialect, wording, tools, reword)
            except RejectedError as rejection:
                said = MARK.sub("", str(rejection)).replace(GUARD, "")[:200]
                causes.append(f"is rejected by the chat template ({said})")
                continue
            if attempt is None:
                causes.append("loses the words of every message in the chat template")
            elif not attempt.dropped:
                return attempt
            elif best is None or len(attempt.dropped) < len(best.dropped):
                best = attempt
            break
    if best is None:
        raise RecordError(place, causes[0], _REMEDY)
    return best


def _attempt(
    dialect: Dialect, wording: Wording, tools: list[Any] | None, reword: bool
) -> Rendered | None:
    """None unless some words are kept and, without rewording, the calls and their results too."""
    marked = Marked(wording.messages, tools or [])
    thinking = bool(marked.thoughts)
    defined = marked.tools or tools

    def render(messages: list[Message], prompt: bool) -> str:
        with contextlib.suppress(RejectedError):
            return dialect.run(messages, defined, thinking, add_generation_prompt=prompt)
        return ""

    first = dialect.run(marked.messages, defined, thinking)
    whole = restore_reasoning(first, marked, render, dialect.program.source)
    text = dialect.run(wording.messages, tools, thinking) if whole == first else MARK.sub("", whole)
    dropped, repeated = marked.dropped_and_repeated(whole)
    if dropped and len(dropped) == len(marked.pieces):
        return None
    if not reword and set(dropped) - {DEFINITIONS, *WORDS.values()}:
        return None
    changes = [f"has no {lack}" for lack in wording.lacks]
    changes += [f"repeats {what}" for what in dict.fromkeys(repeated)]
    return Rendered(text, True, tuple(changes), tuple(dropped))


def _prepared(message: Message, dialect: Dialect) -> Message:
    if PARTS in message and not dialect.reads_parts(message):
        message = {key: value for key, value in message.items() if key != PARTS}
    if message["role"] == "developer" and "developer" not in dialect.program.source:
        return message | {"role": "system"}  # That is OpenAI's newer name for it.
    content = message["content"]
    if message["role"] == "assistant" and not EMPTY_THOUGHT.match(content):
        # An answer that only speaks of the tag would be cut off there.
        return message | {"content": content.replace("</think>", f"<{GUARD}/think>")}
    return message


def _rewordings(given: Wording, dialect: Dialect) -> Iterator[Wording]:
    """The conversation, then ever greater changes. Those that cannot suffice are passed over."""
    tried = []
    spelled = _defined_in_words(given)
    starts = [given, spelled] if dialect.has_definitions else [spelled]
    for_calls = _FOR_TOOLS if dialect.has_calls else _FOR_TOOLS[-2:]
    for for_tools, wording, as_user, in_turns in itertools.product(
        for_calls, starts, [(), (_AS_USER,)], [(), (_IN_TURNS,)]
    ):
        for change, lack in for_tools + as_user + in_turns:
            messages = change(wording.messages)
            if messages != wording.messages:
                wording = Wording(messages, wording.tools, (*wording.lacks, lack))
        if (wording.messages, wording.tools) not in tried:
            tried.append((wording.messages, wording.tools))
            yield wording


def _defined_in_words(given: Wording) -> Wording:
    if not given.tools:
        return given
    messages = list(given.messages)
    words = "\n".join(["Tools:", *(to_json(tool["function"]) for tool in given.tools)])
    system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
    messages.insert(0, {"role": "system", "content": f"{system}\n\n{words}".lstrip()})
    lack = "form for such tool definitions, so the system gives them as JSON"
    return Wording(messages, [], (lack,))


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each call in a message of its own, followed by its result."""
    result = []
    rest = list(messages)
    while rest:
        message = rest.pop(0)
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            result.append(message)
            continue
        for call in calls:
            result.append(message | {"tool_calls": [call]})
            message = {"role": message["role"], "content": ""}
            answers = itertools.takewhile(lambda m: m["role"] == "tool", rest)
            if answer := next((m for m in answers if m.get("tool_call_id") == call["id"]), None):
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


def _as_user(messages: list[Message], replaced: Callable[[str], bool]) -> list[Message]:
    """Those speakers become the user, in one message, since many templates insist on turns."""
    result: list[Message] = []
    joining = False
    for message in messages:
        changed = replaced(message["role"])
        if changed:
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
        role = message["role"]
        last = result[-1] if result else {"role": "system"}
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
_no_system = partial(_as_user, replaced=lambda role: role == "system")
_usual_roles = partial(_as_user, replaced=lambda role: role not in USUAL_ROLES)
_AS_USER: _Change = _no_system, "place for such system messages, so the user says their words"
_IN_TURNS: _Change = _in_turns, "place for roles in this order, so they are made to take turns"
_SINGLE = _one_call_at_a_time, "form for several tool calls at once, so they are made one by one"
_BEFORE = _with_words_before_calls, "place for words beside a tool call, so they are said before it"
_TEXT = _with_calls_as_text, "form for tool calls like these, so the assistant says them, as JSON"
_ROLES = _usual_roles, "role for tools or other speakers here, so the user says their words"
_FOR_TOOLS: list[tuple[_Change, ...]] = [
    (),
    (_SINGLE,),
    (_BEFORE,),
    (_SINGLE, _BEFORE),
    (_TEXT,),
    (_TEXT, _ROLES),
]

"""A conversation -> its text under a model's chat template, with every piece in it once."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from imatrix.text import reasoning
from imatrix.text.conversations import PARTS, Conversation, Message
from imatrix.text.dialect import Dialect, definitions, learn
from imatrix.text.faults import RecordError
from imatrix.text.forms import Wording, rewordings
from imatrix.text.jinja import Program, RejectedError, UnfitError
from imatrix.text.marks import DEFINITIONS, EMPTY_THOUGHT, GUARD, MARK, WORDS, Marked
from imatrix.text.preambles import preamble

_REMEDY = "give another with --chat-template-file, or save such conversations as plain text"


class Rendered(NamedTuple):
    text: str
    #: What the template needed changed, and what it still drops, as ends of "the chat template".
    changes: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    #: What the template writes before a conversation without a system message.
    preamble: str = ""


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], token_names: Mapping[str, str]) -> None:
        self._sources = sources
        self._token_names = tuple(token_names.items())

    def render(self, conversation: Conversation, reword: bool = True) -> Rendered:
        """With `reword`, what the template has no form for goes into ordinary messages."""
        dialect = self._dialect(conversation)
        messages = [_prepared(m, dialect) for m in conversation.messages]
        given = Wording(messages, conversation.tools)
        wordings = rewordings(given, dialect.has_calls, dialect.has_definitions)
        best, cause = None, None
        for attempt in _attempts(dialect, wordings if reword else iter([given])):
            if isinstance(attempt, RejectedError):
                said = MARK.sub("", str(attempt)).replace(GUARD, "")[:200]
                cause = cause or f"is rejected by the chat template ({said})"
            elif not _suffices(attempt, reword):
                cause = cause or "loses the words of every message in the chat template"
            elif best is None or len(attempt.dropped) < len(best.dropped):
                best = attempt
                if not best.dropped:
                    break
        if best is None:
            raise RecordError(conversation.place, cause or "", _REMEDY)
        changes = [f"has no {lack}" for lack in best.lacks]
        changes += [f"repeats {what}" for what in dict.fromkeys(best.repeated)]
        before = _preamble(dialect, any("reasoning" in message for message in messages))
        return Rendered(best.text, tuple(changes), tuple(dict.fromkeys(best.dropped)), before)

    def _dialect(self, conversation: Conversation) -> Dialect:
        calls = any("tool_calls" in message for message in conversation.messages)
        source = self._sources.get("tool_use") if calls or conversation.tools else None
        if not (source := source or self._sources.get("default")):
            raise UnfitError(
                "the model has no chat template for this conversation; "
                "give one with --chat-template-file, or give plain text"
            )
        return _learnt(source, self._token_names)


class _Attempt(NamedTuple):
    text: str
    lacks: tuple[str, ...]
    pieces: int
    dropped: list[str]
    repeated: list[str]


def _attempts(dialect: Dialect, wordings: Iterator[Wording]) -> Iterator[_Attempt | RejectedError]:
    for wording in wordings:
        for tools in definitions(wording.tools):
            try:
                yield _attempt(dialect, wording, tools)
            except RejectedError as rejection:
                yield rejection
            else:
                break


def _attempt(dialect: Dialect, wording: Wording, tools: list[Any] | None) -> _Attempt:
    marked = Marked(wording.messages, tools or [])
    thinking = bool(marked.thoughts)

    def render(messages: list[Message], prompt: bool) -> str:
        return dialect.run(messages, marked.tools or tools, thinking, add_generation_prompt=prompt)

    first = render(marked.messages, False)
    whole = reasoning.restore(first, marked, render, dialect.program.source)
    text = dialect.run(wording.messages, tools, thinking) if whole == first else MARK.sub("", whole)
    return _Attempt(text, wording.lacks, len(marked.pieces), *marked.faults(whole))


def _suffices(attempt: _Attempt, reword: bool) -> bool:
    """Some words must be kept. Without rewording, so must the calls and their results."""
    if attempt.dropped and len(attempt.dropped) == attempt.pieces:
        return False
    return reword or set(attempt.dropped) <= {DEFINITIONS, *WORDS.values()}


def _prepared(message: Message, dialect: Dialect) -> Message:
    if PARTS in message and not dialect.reads_parts(message):
        message = {key: value for key, value in message.items() if key != PARTS}
    if message["role"] == "developer" and "developer" not in dialect.program.source:
        return message | {"role": "system"}  # That is OpenAI's newer name for it.
    if message["role"] == "assistant" and not EMPTY_THOUGHT.match(content := message["content"]):
        # An answer that only speaks of the tag would be cut off there.
        return message | {"content": content.replace("</think>", f"<{GUARD}/think>")}
    return message


@lru_cache(maxsize=8)
def _learnt(source: str, token_names: tuple[tuple[str, str], ...]) -> Dialect:
    return learn(Program(source, dict(token_names)))


_preamble = lru_cache(maxsize=16)(preamble)

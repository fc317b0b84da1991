"""The text that is scored when no other is given: four kinds, which are reported apart.

A release scores it with every file, so each token that is computed should count. Chunks therefore
begin where a document does, or go on with one, and are scored from near their start.
"""

import bisect
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.errors import TextError
from imatrix.text.chat.conversations import Conversation, Rendered, read_conversation
from imatrix.text.chunks import in_turns
from imatrix.text.cutter import Cutter
from imatrix.text.tokenizer import Tokenizer, Tokens

log = logging.getLogger(__name__)

#: The name of each kind, with its file.
KINDS = {
    "built-in prose": "evaluation.txt",
    "built-in code": "evaluation-code.jsonl",
    "built-in languages": "evaluation-languages.jsonl",
    "built-in conversations": "evaluation-conversations.jsonl",
}
_KIND_TOKENS = 2048
_USUAL_TOKENS = 4096  # Of all kinds together. A release computes them for each of its files.
_CONTEXT = 32  # Tokens at a chunk's start that are only read.
_LEAST_SHARE = 0.25  # Of a chunk of conversations that must be the assistant's.


class Piece(NamedTuple):
    tokens: Tokens
    marks: NDArray[np.bool_]
    """Which of the last tokens count."""


def paths() -> list[Path]:
    return [_path(name) for name in KINDS.values()]


def records(name: str) -> list[dict[str, Any]]:
    """Those of one of our files of JSON lines."""
    return [json.loads(line) for line in _path(name).read_bytes().splitlines()]


def _path(name: str) -> Path:
    return Path(str(resources.files("imatrix.data") / name))


def usual_chunks(size: int) -> int:
    """How many are scored unless --chunks says otherwise."""
    return max(len(KINDS), _USUAL_TOKENS // size)


def cut(
    tokenizer: Tokenizer, size: int, framed: bool, template: str | None
) -> list[tuple[int, Piece]]:
    """Each chunk with its kind's place in `KINDS`. The kinds take turns."""
    tokenizer = tokenizer.forgiving()
    if template:
        tokenizer = replace(tokenizer, templates={"default": template})
    prose, code, languages, conversations = KINDS.values()
    documents = [[_path(prose).read_text(encoding="utf-8")]]
    documents += [[record["text"] for record in records(name)] for name in (code, languages)]
    count = max(1, _KIND_TOKENS // size)
    kinds = [_of_documents(texts, tokenizer, size, framed, count) for texts in documents]
    if tokenizer.templates and not framed:
        kinds.append(_of_conversations(records(conversations), tokenizer, size))
    chunks = list(in_turns([itertools.islice(kind, count) for kind in kinds]))
    if not chunks:
        raise TextError(
            f"The built-in evaluation text has too few tokens for one chunk of {size}; give a "
            "longer text with -f, or lower --ctx-size."
        )
    return chunks


def templated_tokens(tokenizer: Tokenizer, text: str) -> Tokens:
    """Of what a chat template wrote, with the vocabulary's opening token unless it wrote that."""
    tokens = tokenizer.tokenize(text, True)
    if len(tokens) and tokens[0] in tokenizer.opening:
        return tokens
    return np.array([*tokenizer.opening, *tokens], np.int32)


def _scored(size: int) -> int:
    return size - 1 - min(_CONTEXT, size // 2)


def _of_documents(
    texts: Sequence[str], tokenizer: Tokenizer, size: int, framed: bool, count: int
) -> Iterator[Piece]:
    """The documents are cut to one length, so that none is crowded out by a wordy tokenizer."""
    cutter = Cutter(tokenizer, size, framed)
    documents = [tokenizer.tokenize(text, False) for text in texts]
    lengths = np.array([len(tokens) for tokens in documents])
    limit = bisect.bisect_left(
        range(lengths.max()), count * cutter.room, key=lambda most: np.minimum(lengths, most).sum()
    )
    for text, tokens in zip(texts, documents, strict=True):
        for passage in cutter.add_document(Rendered(text), [tokens[:limit]]):
            yield Piece(cutter.chunk(passage), np.ones(_scored(size), bool))


def _of_conversations(
    given: Sequence[dict[str, Any]], tokenizer: Tokenizer, size: int
) -> Iterator[Piece]:
    """One that a chunk cuts off opens the next, where only the rest of it counts."""
    rendered = list(_rendered(given, tokenizer))
    if not rendered:
        return
    tokens = np.concatenate([each.tokens for each in rendered])
    marks = np.concatenate([each.marks for each in rendered])
    openings = list(itertools.accumulate(len(each.tokens) for each in rendered))
    cutter = Cutter(tokenizer, size)
    start = 0
    while (stop := start + size) <= len(tokens):
        scored = slice(stop - _scored(size), stop)
        if marks[scored].mean() < _LEAST_SHARE:  # Such as under a template's long system prompt.
            start += max(1, size // 8)
            continue
        yield Piece(cutter.chunk(tokens[start:stop]), marks[scored].copy())
        marks[:stop] = False
        start = max((at for at in openings if start < at <= stop), default=stop)


def _rendered(given: Sequence[dict[str, Any]], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Whole conversations, in which the assistant's tokens are marked."""
    from imatrix.text.chat.template import ChatTemplate  # A given text need not wait for jinja2.

    template = ChatTemplate(tokenizer.templates, tokenizer.token_names)
    faults = []
    for record in given:
        conversation = read_conversation(record["messages"], record, "A built-in conversation")
        try:
            text = str(template.render(conversation).text)
        except TextError as error:
            faults.append(error)
            continue
        tokens = templated_tokens(tokenizer, text)
        marks = np.zeros(len(tokens), bool)
        for span in _answers(conversation, text):
            start, stop = (_shared(tokens, templated_tokens(tokenizer, text[:at])) for at in span)
            ends_turn = stop < len(tokens) and tokens[stop] in tokenizer.special
            marks[start : stop + ends_turn] = True
        yield Piece(tokens, marks)
    if len(faults) == len(given):
        log.warning("Leaving out the conversations, since the base's chat template takes none.")


def _answers(conversation: Conversation, text: str) -> Iterator[tuple[int, int]]:
    """Where the assistant's words and calls are in the conversation's text."""
    place = 0
    for message in conversation.messages:
        parts = [message["content"]]
        for call in message.get("tool_calls", ()):
            parts += [call["function"]["name"], *map(str, call["function"]["arguments"].values())]
        starts = []
        for part in filter(None, parts):
            if (start := text.find(part, place)) >= 0:
                starts.append(start)
                place = start + len(part)
        if starts and message["role"] == "assistant":
            yield starts[0], place


def _shared(tokens: Tokens, start: Tokens) -> int:
    """How many tokens both begin with."""
    length = min(len(tokens), len(start))
    differing = np.flatnonzero(tokens[:length] != start[:length])
    return int(differing[0]) if len(differing) else length

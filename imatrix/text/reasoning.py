"""Puts back the reasoning that a template leaves out.

A template is made for prompts, so it drops the reasoning of earlier turns, or all of it. The model
wrote each turn when that was the last, and with its reasoning. So the stretch that leads up to a
turn's words is taken from the conversation as it was then. If even that lacks the reasoning, it
goes between the template's own tags, where the template lets the model begin.
"""

import re
from collections.abc import Callable

from imatrix.text.conversations import Message, Reasoning
from imatrix.text.jinja import RejectedError
from imatrix.text.marks import MARK, Marked

#: Gives the text of some messages, and with True the prompt for an answer too.
Render = Callable[[list[Message], bool], str]

# What stands before and after reasoning. A template's source shows which pair is its model's.
_TAGS = (
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "\n<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<think>", "</think>"),
)


def restore(text: str, marked: Marked, render: Render, source: str) -> str:
    """`text` is that of all the marked messages, from the template with this `source`."""
    tags = next((pair for pair in _TAGS if pair[0].strip() in source), None)
    for index, thought in marked.thoughts.items():
        if thought in text or not (lead := _lead(text, marked, index)):
            continue
        before, first = lead
        start, end = _after(text, before), text.index(first)
        then = _stretch(render, marked.messages[: index + 1], False, before)
        then, found, _ = then.partition(first)
        if not (found and MARK.findall(then) == [thought]):
            prompt = _stretch(render, marked.messages[:index], True, before) if tags else ""
            reasoning, speaks = marked.messages[index]["reasoning"], first in marked.starts.values()
            if not (prompt or speaks):
                prompt = _stretch(render, marked.messages[:index], True, before)
            then = _inserted(reasoning, text[start:end], prompt, tags, speaks)
        text = text[:start] + then + text[end:]
    return text


def _lead(text: str, marked: Marked, index: int) -> tuple[str, str] | None:
    """The mark before a message, or "", and the message's first. None if it is not there."""
    before = ""
    for mark in MARK.findall(text):
        if marked.pieces[mark].message == index:
            return before, mark
        before = mark
    return None


def _after(text: str, mark: str) -> int:
    return text.rindex(mark) + len(mark) if mark else 0


def _stretch(render: Render, messages: list[Message], prompt: bool, after: str) -> str:
    try:
        text = render(messages, prompt)
    except RejectedError:
        return ""
    return text[_after(text, after) :] if after in text else ""


def _inserted(
    reasoning: Reasoning, lead: str, prompt: str, tags: tuple[str, str] | None, speaks: bool
) -> str:
    """`lead` with the reasoning in it. It leads up to a message's words, or else to its calls."""
    if tags:
        opening, closing = (re.escape(tag.strip()) for tag in tags)
        begun = re.compile(rf"{opening}(\s*)(?:{closing}\s*)?")
        opened = re.search(begun.pattern + r"\Z", prompt)
        empty = begun.search(lead)
        if reasoning.opening.strip() != tags[0].strip() or reasoning == Reasoning(reasoning.text):
            example = opened or empty
            on_lines = tags[0] == "<think>" and not (example and not example[1])
            reasoning = Reasoning(reasoning.text, *(() if on_lines else tags))
        if empty:  # The template has begun it, or written one with nothing in it.
            return lead[: empty.start()] + reasoning.spelled() + lead[empty.end() :]
        prompt = prompt[: opened.start()] if opened else prompt
    place = len(prompt) if prompt and lead.startswith(prompt) else len(lead) if speaks else None
    if place is None:
        return lead
    if speaks and not lead[place:].strip():
        place = len(lead)
    return lead[:place] + reasoning.spelled() + lead[place:]

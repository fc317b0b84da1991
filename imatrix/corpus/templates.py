"""A model's chat template, run in jinja2's sandbox with the conventions of transformers."""

import copy
import logging
import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from imatrix.corpus.conversations import Conversation, Message, to_json
from imatrix.corpus.forms import USUAL_ROLES, Form, forms, rewordings
from imatrix.corpus.json_values import RECORD_LIMIT

log = logging.getLogger(__name__)

# Templates print today's date. A fixed one gives the same tokens when a run resumes tomorrow.
_TODAY = datetime(2025, 1, 15, 12)
_PROBE = re.compile(r"probe\d+x")
_WORDS = {role: f"the words of some of the {role}'s messages" for role in USUAL_ROLES}
_REMEDY = "leave such conversations out, or save them as plain text"


class UnfitError(Exception):
    """The template cannot represent a conversation. The message has the cause and the remedy."""


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], token_names: Mapping[str, str]) -> None:
        self._sources = sources
        self._token_names = token_names
        self._warned: set[str] = set()

    def render(self, conversation: Conversation, reword: bool = True) -> str:
        """With `reword`, what the template has no form for goes into ordinary messages."""
        messages = conversation.messages
        calls = any("tool_calls" in message for message in messages)
        source = self._sources.get("tool_use") if calls or conversation.tools else None
        source = source or self._sources.get("default")
        if not source:
            raise UnfitError(
                "the model has no chat template for this conversation; "
                "give plain text, or use a model that has one"
            )
        if "developer" not in source:  # OpenAI's newer name for the system.
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        refusals: list[UnfitError] = []
        incomplete: list[tuple[str, list[str]]] = []
        for reworded, lacks in rewordings(messages) if reword else [(messages, [])]:
            for form in forms(reworded, conversation.tools):
                try:
                    text = self._run(source, form)
                    dropped = self._dropped(source, form)
                except UnfitError as refusal:
                    refusals.append(refusal)
                    continue
                warnings = [f"has no {lack}" for lack in lacks]
                if not dropped:
                    return self._with_warnings(text, warnings, conversation.place)
                incomplete.append((text, warnings + [f"drops {what}" for what in dropped]))
        if not incomplete:
            raise refusals[0]
        text, warnings = incomplete[0]
        return self._with_warnings(text, warnings if reword else [], conversation.place)

    def _with_warnings(self, text: str, warnings: list[str], place: str) -> str:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s: the chat template %s.", place, warning)
        return text

    def _dropped(self, source: str, form: Form) -> list[str]:
        """The words that the template passes over. It must keep some, and all to do with tools."""
        probed, probes = _with_probes(form.messages)
        shown = set(_PROBE.findall(self._run(source, form._replace(messages=probed)).lower()))
        dropped = [what for probe, what in probes.items() if probe not in shown]
        needed = [what for what in dropped if what not in _WORDS.values()]
        if needed or (dropped and len(dropped) == len(probes)):
            what = needed[0] if needed else "the words of every message"
            raise UnfitError(f"the model's chat template drops {what}; {_REMEDY}")
        return dropped

    def _run(self, source: str, form: Form) -> str:
        # Templates written for llama.cpp may change lists, so they get copies.
        messages, tools = copy.deepcopy((form.messages, form.tools))
        for message in messages if form.in_parts else ():
            message["content"] = _Parts(message["content"])
        parts = []
        length = 0
        try:
            for part in _compile(source).generate(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=False,
                **self._token_names,
            ):
                parts.append(part)
                if (length := length + len(part)) > 2 * RECORD_LIMIT:
                    raise OverflowError(f"it writes more than {2 * RECORD_LIMIT:,} characters")
        except jinja2.TemplateSyntaxError as error:
            raise UnfitError(
                f"the model's chat template is not valid Jinja (line {error.lineno}: "
                f"{error.message}); give plain text"
            ) from error
        except Exception as error:  # A template is a program, and can raise anything.
            cause = " ".join(str(error).split())[:200]
            raise UnfitError(
                f"the model's chat template rejects this conversation ({cause}); {_REMEDY}"
            ) from error
        return "".join(parts)


def _with_probes(messages: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """A copy with a unique word in each message and each tool call, and what each marks."""
    probes: dict[str, str] = {}

    def probe(what: str) -> str:
        word = f"probe{len(probes)}x"
        probes[word] = what
        return word

    messages = copy.deepcopy(messages)
    for message in messages:
        role = message["role"]
        if message["content"].strip() or role not in USUAL_ROLES:
            # At the end, since a template may drop the reasoning with which a message starts.
            message["content"] += probe(_WORDS.get(role, f'messages with the role "{role}"'))
        for call in message.get("tool_calls", ()):
            call["function"]["name"] = probe("tool calls")
    return messages, probes


class _Parts(list[dict[str, str]]):
    """A content as a list of parts. Where a template prints it whole, it is its text."""

    def __init__(self, text: str) -> None:
        super().__init__([{"type": "text", "text": text}] if text else [])

    def __str__(self) -> str:
        return "".join(part["text"] for part in self)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = to_json  # Jinja's own escapes HTML and sorts keys.
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_TODAY.strftime)
    return environment.from_string(source)

"""A model's chat template, run in jinja2's sandbox with the conventions of transformers."""

import copy
import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from imatrix.corpus.conversations import Conversation, Message, to_json
from imatrix.corpus.json_values import RECORD_LIMIT

# Templates print today's date. A fixed one gives the same tokens when a run resumes tomorrow.
_TODAY = datetime(2025, 1, 15, 12)
_PROBE = re.compile(r"probe\d+x")
_REMEDY = "leave such conversations out, or save them as plain text"


class UnfitError(Exception):
    """The template cannot represent a conversation. The message has the cause and the remedy."""


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], token_names: Mapping[str, str]) -> None:
        self._sources = sources
        self._token_names = token_names

    def render(self, conversation: Conversation) -> str:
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
        try:
            return self._complete(source, messages, conversation.tools)
        except UnfitError:
            if not calls:
                raise
        # Most templates take a call's arguments as an object, but some only as a JSON string.
        return self._complete(source, _with_serialized_arguments(messages), conversation.tools)

    def _complete(self, source: str, messages: list[Message], tools: list[Any]) -> str:
        """Render, and make sure that the template passes over no tool call and no unusual role."""
        text = self._run(source, messages, tools)
        probed, probes = _with_probes(messages)
        if probes:
            shown = set(_PROBE.findall(self._run(source, probed, tools).lower()))
            if dropped := [what for probe, what in probes.items() if probe not in shown]:
                raise UnfitError(f"the model's chat template drops {dropped[0]}; {_REMEDY}")
        return text

    def _run(self, source: str, messages: list[Message], tools: list[Any]) -> str:
        # Templates written for llama.cpp may change lists, so they get copies.
        messages, tools = copy.deepcopy((messages, tools))
        parts = []
        length = 0
        try:
            for part in _compile(source).generate(
                messages=messages,
                tools=tools or None,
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
    """A copy with a unique word in each part that a template may not know, and what each marks."""
    probes: dict[str, str] = {}

    def probe(what: str) -> str:
        word = f"probe{len(probes)}x"
        probes[word] = what
        return word

    messages = copy.deepcopy(messages)
    for message in messages:
        if message["role"] not in ("system", "user", "assistant"):
            message["content"] = probe(f'messages with the role "{message["role"]}"')
        for call in message.get("tool_calls", ()):
            call["function"]["name"] = probe("tool calls")
    return messages, probes


def _with_serialized_arguments(messages: list[Message]) -> list[Message]:
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            if not isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = to_json(arguments)
    return messages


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

"""A model's chat template, run in jinja2's sandbox with the conventions of transformers."""

import contextlib
import copy
import logging
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from imatrix.corpus.conversations import Conversation, Message, in_words, to_json
from imatrix.corpus.json_values import RECORD_LIMIT

log = logging.getLogger(__name__)

# Templates print today's date. A fixed one gives the same tokens when a run resumes tomorrow.
_TODAY = datetime(2025, 1, 15, 12)
_PROBE = re.compile(r"probe\d+x")
_USUAL_ROLES = ("system", "user", "assistant")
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
        try:
            return self._complete(source, messages, conversation.tools)
        except UnfitError as error:
            refusal = error
        for change, warning in _CHANGES:
            if (changed := change(messages)) == messages or (warning and not reword):
                continue
            with contextlib.suppress(UnfitError):
                text = self._complete(source, changed, conversation.tools)
                if warning and warning not in self._warned:
                    self._warned.add(warning)
                    log.warning("%s: the chat template has no %s.", conversation.place, warning)
                return text
        raise refusal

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
        if message["role"] not in _USUAL_ROLES:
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


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    return [
        {"role": m["role"], "content": in_words(m)} if "tool_calls" in m else m for m in messages
    ]


def _with_usual_roles(messages: list[Message]) -> list[Message]:
    """Other speakers become the user, in one message, since many templates insist on turns."""
    result: list[Message] = []
    joining = False
    for message in _with_calls_as_text(messages):
        if unusual := message["role"] not in _USUAL_ROLES:
            message = {"role": "user", "content": message["content"]}
        if (unusual or joining) and result and result[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{result.pop()['content']}\n{message['content']}"}
        result.append(message)
        joining = unusual
    return result


# For a conversation that a template rejects or cuts short, the slightest change first.
_CHANGES: list[tuple[Callable[[list[Message]], list[Message]], str]] = [
    (_with_serialized_arguments, ""),  # Most take an object there, but some only a JSON string.
    (_with_calls_as_text, "form for tool calls, so the assistant says them, as JSON"),
    (_with_usual_roles, "role for tools or other speakers, so the user says their words"),
]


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

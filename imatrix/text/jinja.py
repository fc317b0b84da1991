"""Runs a chat template in jinja2's sandbox, with the conventions of transformers."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from imatrix.text.json_values import RECORD_LIMIT
from imatrix.text.serialized import to_json

# Templates print today's date. A fixed one gives the same tokens when a run resumes tomorrow.
_TODAY = datetime(2025, 1, 15, 12)


class UnfitError(Exception):
    """The template can take no conversation at all. The message has the cause and the remedy."""


class RejectedError(Exception):
    """The template cannot take one conversation. The message has the cause."""


class Program:
    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {"documents": None, "add_generation_prompt": False, **token_names}
        self._defaults["datetime"] = _TODAY.strftime("%b %d %Y %H:%M:%S GMT")  # As llama.cpp has.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = to_json  # Jinja's own escapes HTML and sorts keys.
        environment.filters["from_json"] = json.loads
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_TODAY.strftime)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UnfitError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "give another with --chat-template-file, or give plain text"
            ) from error

    def run(self, **variables: Any) -> str:
        parts = []
        length = 0
        try:
            for part in self._template.generate(self._defaults | variables):
                parts.append(part)
                if (length := length + len(part)) > 2 * RECORD_LIMIT:
                    raise OverflowError(f"it writes more than {2 * RECORD_LIMIT:,} characters")
        except Exception as error:  # A template is a program, and can raise anything.
            raise RejectedError(" ".join(str(error).split())) from error
        return "".join(parts)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

"""The Jinja template of a card: ours, or the publisher's own."""

import dataclasses
import difflib
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.sandbox import SandboxedEnvironment

from imatrix.errors import OptionError
from imatrix.options.recipe import read_option_text
from imatrix.options.values import FilePath
from imatrix.workflows.release import card, front_matter

OURS = Path(__file__).with_name("card.md.jinja")

_GIVEN_BY_JINJA = ("loop", "caller", "varargs", "kwargs", "self")
_OTHER_FILES = (nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport)
_FRAME = "<template>"  # What a traceback calls a template that was made from a string.


class CardTemplate:
    """A misspelt name is refused at once, in whichever branch it stands."""

    def __init__(self, file: FilePath | None = None) -> None:
        self._path = Path(file or OURS)
        source = read_option_text("--card-template", self._path)
        environment = SandboxedEnvironment(
            undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        # The same release must give the same card.
        del environment.filters["random"], environment.globals["lipsum"]
        try:
            self._require_known_names(environment.parse(source), environment)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise self._refusal(error.lineno, str(error.message)) from None

    def render(self, contents: card.Contents) -> tuple[dict[str, Any], str]:
        """The front matter's keys, and the text. A template's own keys win over ours."""
        variables = vars(card.variables(contents))
        try:
            top, text = front_matter.split(self._template.render(variables))
            keys = card.metadata(contents) | front_matter.parse(top)
        except Exception as error:  # A template is a program, and can raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == _FRAME]
            raise self._refusal(lines[-1] if lines else 1, str(error)) from None
        return {key: value for key, value in keys.items() if value is not None}, text

    def _require_known_names(self, tree: nodes.Template, environment: jinja2.Environment) -> None:
        if other := next(tree.find_all(_OTHER_FILES), None):
            raise self._refusal(other.lineno, "a card's template cannot use another file")
        names = {*_fields(card.Variables), *environment.globals, *_GIVEN_BY_JINJA}
        names.update(node.name for node in tree.find_all(nodes.Name) if node.ctx != "load")
        names.update(node.name for node in tree.find_all(nodes.Macro))
        for name in tree.find_all(nodes.Name):
            self._require_among(names, name.name, name.lineno)
        for use in tree.find_all(nodes.Filter):
            self._require_among(environment.filters, use.name, use.lineno)

        attributes = {*_fields(card.File), *_fields(card.OtherFile), *_fields(card.Example)}
        for kind in (str, list, dict, LoopContext, jinja2.utils.Cycler):
            attributes.update(name for name in dir(kind) if not name.startswith("_"))
        # Those of the template's own dicts and namespaces, and those that `groupby` gives.
        attributes.update(str(getattr(pair.key, "value", "")) for pair in tree.find_all(nodes.Pair))
        attributes.update(node.key for node in tree.find_all(nodes.Keyword))
        attributes.update(node.attr for node in tree.find_all(nodes.NSRef))
        attributes.update(["grouper", "list", "depth0", "index0"])
        for attribute in tree.find_all(nodes.Getattr):
            self._require_among(attributes, attribute.attr, attribute.lineno)

    def _require_among(self, known: Collection[str], name: str, line: int) -> None:
        if name not in known:
            near = difflib.get_close_matches(name, sorted(known), 1)
            guess = f" (did you mean {near[0]!r}?)" if near else ""
            raise self._refusal(line, f"{name!r:.60} is undefined{guess}")

    def _refusal(self, line: int | None, cause: str) -> OptionError:
        said = " ".join(cause.split())[:300].rstrip(".")
        return OptionError(
            f"{self._path}, line {line}: {said}; see {OURS} for an example and the variables."
        )


def _fields(record: type) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]

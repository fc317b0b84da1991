"""Writes the command reference and the keywords' types. A test fails while either is stale."""

import textwrap
from pathlib import Path

from typer.testing import CliRunner

from imatrix.cli import COMMANDS, app
from imatrix.options.catalog import GROUPS
from imatrix.options.declaring import Group

PAGE = Path(__file__).resolve().parent.parent / "docs/commands.md"
KEYWORDS = PAGE.parent.parent / "imatrix/options/keywords.py"
IMPORTS = '''\
"""The public functions' keywords, for type checkers, from `python -m scripts.commands`."""

# fmt: off

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from imatrix.options.values import FilePath
from imatrix.progress import Reporting
'''
OPENING = """# Commands

Generated from `--help` by `python -m scripts.commands`. `python -m imatrix` works too.

Results go to standard output; progress, notes and warnings to standard error. With `--json`,
standard output holds one object and nothing else, and an undefined number is `null`.

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 1 | Refused or failed, with one message; or `check` or `doctor` found an error |
| 2 | Wrong usage |
| 130, 143 | Stopped by SIGINT or SIGTERM |
"""


def page() -> str:
    sections = [OPENING]
    for words in ([], *([command] for command in COMMANDS)):
        shown = CliRunner().invoke(app, [*words, "--help"], prog_name="imatrix", terminal_width=100)
        sections.append(f"## {' '.join(['imatrix', *words])}\n\n```text\n{shown.output}```\n")
    return "\n".join(sections)


def keywords() -> str:
    """A class for each group of options, and one for each function that joins its groups."""
    classes = {}

    def typed(group: type[Group]) -> str:
        name = "_" + group.__name__.removesuffix("Options")
        parents = [parent for parent in group.__bases__ if parent is not Group]
        bases = ", ".join(map(typed, parents)) or "TypedDict"
        own = {n: o for n, o in group.declarations().items() if n in group.__annotations__}
        own.pop("types", None)  # A parameter of `release` itself.
        lines = [f"    {keyword}: {each.value.python} | None\n" for keyword, each in own.items()]
        classes[name] = f"class {name}({bases}, total=False):\n{''.join(lines)}"
        return name

    functions = []
    for command, groups in GROUPS.items():
        opening = f"class {command.capitalize()}Keywords({', '.join(map(typed, groups))}):"
        functions.append(textwrap.fill(opening, 100, subsequent_indent=" " * 4) + "\n    pass\n")
    return "\n\n".join([IMPORTS, *classes.values(), *functions])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    KEYWORDS.write_text(keywords(), encoding="utf-8")

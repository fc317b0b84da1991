"""Writes the command reference and the keywords' types. A test fails while either is stale."""

import textwrap
from collections import defaultdict
from pathlib import Path

from typer.testing import CliRunner

from imatrix.cli import COMMANDS, app
from imatrix.options.catalog import OPTIONS

PAGE = Path(__file__).resolve().parent.parent / "docs/commands.md"
KEYWORDS = PAGE.parent.parent / "imatrix/options/keywords.py"
FUNCTIONS = {
    "CollectKeywords": ("collect",),
    "CollectorKeywords": ("Collector",),
    "CorpusKeywords": ("corpus",),
    "QuantizeKeywords": ("quantize", "refine"),
    "PlanKeywords": ("plan",),
    "CheckKeywords": ("check",),
    "EvaluateKeywords": ("evaluate",),
    "ReleaseKeywords": ("release",),
    "DoctorKeywords": ("doctor",),
}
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
    """A class for each set of options that the same functions take, and one for each function."""
    groups = defaultdict(list)
    for name, option in OPTIONS.items():
        takers = tuple(each for each, uses in FUNCTIONS.items() if option.serves(*uses))
        groups[takers].append(f"    {name}: {option.value.python} | None\n")
    shared = {takers: f"_Shared{n}" for n, takers in enumerate(t for t in groups if t[1:])}
    classes = [
        f"class {name}(TypedDict, total=False):\n{''.join(groups[takers])}"
        for takers, name in shared.items()
    ]
    for function in FUNCTIONS:
        bases = ", ".join(name for takers, name in shared.items() if function in takers)
        bases = textwrap.fill(f"{bases}, total=False", 96, subsequent_indent=" " * 4)
        own = "".join(groups[function,]) or "    pass\n"
        classes.append(f"class {function}(\n    {bases}\n):\n{own}")
    return "\n\n".join([IMPORTS, *classes])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    KEYWORDS.write_text(keywords(), encoding="utf-8")

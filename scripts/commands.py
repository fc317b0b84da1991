"""Writes docs/commands.md from the commands' --help. A test fails while that page is stale."""

from pathlib import Path

from typer.testing import CliRunner

from imatrix.cli import COMMANDS, app

PAGE = Path(__file__).resolve().parent.parent / "docs/commands.md"
OPENING = """# Commands

Generated from `--help` by `python -m scripts.commands`. `python -m imatrix` works too.

Results go to standard output; progress, notes and warnings to standard error. With `--json`,
standard output holds one object and nothing else, and an undefined number is `null`.

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 1 | Refused or failed, with one message; or `check` found an error |
| 2 | Wrong usage |
| 130, 143 | Stopped by SIGINT or SIGTERM |
"""


def page() -> str:
    sections = [OPENING]
    for words in ([], *([command] for command in COMMANDS)):
        shown = CliRunner().invoke(app, [*words, "--help"], prog_name="imatrix", terminal_width=100)
        sections.append(f"## {' '.join(['imatrix', *words])}\n\n```text\n{shown.output}```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

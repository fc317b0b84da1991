"""Commands for the user to paste into this system's shell."""

import itertools
import os
import shlex
import subprocess
import sys
import unicodedata
from collections.abc import Sequence


def command_line(commands: Sequence[Sequence[object]]) -> str:
    """One line that runs them in turn. It can be printed as it is."""
    lines = []
    for command in filter(None, commands):
        words = [str(word) for word in command]
        if sys.platform == "win32":  # Its names cannot hold control codes.
            lines.append(subprocess.list2cmdline(words))
        else:
            lines.append(" ".join(map(_quoted, words)))
    return " && ".join(lines)


def _quoted(word: str) -> str:
    pieces = []
    for harmless, characters in itertools.groupby(word, _is_harmless):
        piece = "".join(characters)
        if harmless:
            pieces.append(shlex.quote(piece))
        else:
            pieces.append("$'" + "".join(f"\\{byte:03o}" for byte in os.fsencode(piece)) + "'")
    return "".join(pieces) or "''"


def _is_harmless(character: str) -> bool:
    return character.isprintable() or unicodedata.category(character) == "Zs"

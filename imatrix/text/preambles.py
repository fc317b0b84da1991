"""Keeps a template's long default system prompt from crowding out the conversations."""

import os
import re

from imatrix.text.dialect import ANSWER, QUESTION, Dialect
from imatrix.text.marks import MARK, Marked

LONG = 300  # Characters.
SHARE = 0.1


def preamble(dialect: Dialect, thinking: bool) -> str:
    """All that the template writes before the user's first turn begins."""
    marked = Marked([QUESTION, ANSWER, QUESTION], []).messages
    *first, after_user = MARK.split(dialect.attempt(marked[:1], [], thinking))
    after_answer = MARK.split(dialect.attempt(marked[:2], [], thinking))[-1]
    between = MARK.split(dialect.attempt(marked, [], thinking))[-3:-2]
    if not (first and between):
        return ""
    # The user's two turns open alike. The turns before them may end alike too, so that comes off.
    opening = _shared(first[0][::-1], between[0][::-1])[::-1]
    opening = opening.removeprefix(after_answer).removeprefix(after_user)
    return first[0].removesuffix(re.sub(r"^[^<\[]*[>\]]\s*", "", opening))


class Ration:
    """Leaves the preamble in one source's conversations while it is a small share of their text."""

    def __init__(self, bos: str) -> None:
        self._bos = bos
        self._spent = self._total = 0

    def applied(self, text: str, preamble: str) -> str:
        start = len(self._bos) if preamble.startswith(self._bos) else 0
        end = len(_shared(text, preamble))
        if end < len(preamble):  # The turn goes on with the record's own words, so it stays open.
            start, end = preamble.find("\n") + 1, preamble.rfind("\n", 0, end) + 1
        if end - start > LONG:
            if self._spent > SHARE * self._total:
                text = text[:start] + text[end:]
            else:
                self._spent += end - start
        self._total += len(text)
        return text


def _shared(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071

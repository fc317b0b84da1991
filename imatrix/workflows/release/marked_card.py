"""A card that we share with its publisher: our part stands between two marks.

The second mark holds digests of our text and of our keys in the front matter. So any copy, here or
on the Hub, tells by itself what the publisher has changed.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import webencodings

from imatrix.store import digests
from imatrix.workflows.release import front_matter

log = logging.getLogger(__name__)

BEGIN = "<!-- imatrix:begin -->"
END = "<!-- imatrix:end -->"

_ADVICE = "Each run rewrites what stands between these two marks. Write above or below them."
_MARK = re.compile(r"^[ \t]*<!-- imatrix:(begin|end)\b(.*?)-->", re.MULTILINE)
_TEXT = "."  # The name of the text's digest, among those of the keys.
_KEY = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class MarkedCard:
    """Without arguments, one that nobody has written in."""

    top: str = ""
    """The YAML of the front matter."""
    before: str = "\n"
    inside: str = ""
    after: str = "\n"
    written: tuple[tuple[str, str], ...] = ()
    """The digests of what we wrote last."""
    newline: str = "\n"

    @classmethod
    def read(cls, data: bytes, or_without_text: bool = False) -> Self | None:
        """None if it lacks the marks. `or_without_text` takes one that is only front matter."""
        try:
            text, _ = webencodings.decode(data, "utf-8", "strict")
        except UnicodeDecodeError:
            return None
        newline = "\r\n" if "\r\n" in text else "\n"
        top, body = front_matter.split(text.replace("\r\n", "\n"))
        marks = list(_MARK.finditer(body))
        if [mark[1] for mark in marks] != ["begin", "end"]:
            return cls(top) if or_without_text and not body.strip() else None
        begin, end = marks
        written = tuple(re.findall(r"(\S+)=([0-9a-f]{8})\b", end[2]))
        inside = body[begin.end() : end.start()].strip("\n")
        return cls(top, body[: begin.start()], inside, body[end.end() :], written, newline)

    def to_bytes(self) -> bytes:
        begin = BEGIN.replace("-->", f"{_ADVICE} -->")
        end = END.replace("-->", "".join(f"{name}={each} " for name, each in self.written) + "-->")
        text = f"---\n{self.top}---\n{self.before}{begin}\n\n{self.inside}\n\n{end}{self.after}"
        return text.replace("\n", self.newline).encode(errors="replace")

    @property
    def is_edited_inside(self) -> bool:
        is_empty = not self.inside.strip()
        return not is_empty and _digest(self.inside.split()) != dict(self.written).get(_TEXT)

    @property
    def own(self) -> str | None:
        """A digest of all that the publisher has done to it. None if that is nothing."""
        top = self.top
        for key in self._untouched_keys():
            top = _with_key(top, key, "")
        removed = sorted(dict(self.written).keys() - {_TEXT} - (self._keys() or {}).keys())
        inside = self.inside if self.is_edited_inside else ""
        parts = [top.split(), removed, self.before.split(), inside.split(), self.after.split()]
        return digests.of_value(parts) if any(parts) else None

    def updated(self, keys: Mapping[str, Any], text: str) -> Self:
        """An edit between the marks stays only as long as we have nothing new to say there."""
        text = text.strip("\n").replace("<!-- imatrix:", "<!-- imatrix :")
        written = {_TEXT: _digest(text.split())}
        written |= {key: _digest(value) for key, value in keys.items() if _KEY.fullmatch(key)}
        if self.is_edited_inside and written[_TEXT] == dict(self.written).get(_TEXT):
            text = self.inside
        if self._keys() is None:
            log.warning("The card's front matter is not valid YAML, so it is left as it is.")
            written = dict(self.written) | {_TEXT: written[_TEXT]}
        return replace(self, top=self._top_with(keys), inside=text, written=tuple(written.items()))

    def _top_with(self, keys: Mapping[str, Any]) -> str:
        """Key by key, so that the publisher's comments, order and spelling stay."""
        present = self._keys()
        if present is None:
            return self.top
        top = self.top
        for key in self._untouched_keys():
            if key not in keys:
                top = _with_key(top, key, "")
            elif keys[key] != present[key]:
                top = _with_key(top, key, front_matter.spell({key: keys[key]}))
        known = present.keys() | dict(self.written).keys()  # One that they took out stays out.
        return top + front_matter.spell({key: keys[key] for key in keys if key not in known})

    def _keys(self) -> dict[str, Any] | None:
        try:
            return front_matter.parse(self.top)
        except ValueError:
            return None

    def _untouched_keys(self) -> list[str]:
        keys = self._keys() or {}
        return [key for key, each in self.written if key in keys and _digest(keys[key]) == each]


def _with_key(top: str, key: str, lines: str) -> str:
    """`lines` take the place of the key and its value."""
    entry = rf"^[\"']?{re.escape(key)}[\"']? *:.*\n(?:(?:(?:#.*)?\n)*[ -].*\n)*"
    return re.sub(entry, lambda _: lines, top, flags=re.MULTILINE)


def _digest(value: object) -> str:
    return digests.of_value(ascii(value))[:8]

"""Which fields of a dataset's records may hold its text, judged by what they hold."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from imatrix.text.chat.conversations import is_conversation
from imatrix.text.chat.serialized import to_json

Record = Mapping[Any, Any]

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
USUAL_FIELDS = (*CONVERSATION_FIELDS, "text", "content", "body")
#: What may stand beside a conversation.
COMPANIONS = ("tools", "functions", "system")
_LABEL = re.compile(
    r"(.*[_ .])?(id|uuid|url|source|title|name|path|lang|language|date|time|timestamp|author"
    r"|license|label|category|type|split|version|hash)",
    re.IGNORECASE,
)
_STAMP = re.compile(
    r"""(\d{4}[-/.]\d\d?[-/.]\d\d? | \d\d?[-/.]\d\d?[-/.]\d{4}     # A date in numbers or words,
        | (\w{3,9},?\ )?(\d\d?\ [a-z]{3,9}|[a-z]{3,9}\ \d\d?),?\ \d{4}
        ) ([T,\ ]+\d\d?:[-+:.\d\ ]+[a-z]{0,4})?                    # with its time.
    | <?(\w+://|urn:)\S+ | [\da-f-]{24,} | (text|application|image)/[-+.\w]+""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_CODE = re.compile(r"(?=.*\d)[!-~]{1,64}")
SENTENCE = 40  # Characters.
_DWARFING = 4  # A field with so many times the characters of another.


def strings(value: Any, name: str = "", depth: int = 8) -> Iterator[tuple[str, str]]:
    """Each string in `value`, with the name by which --field reaches it."""
    if isinstance(value, str):
        yield name, value
    elif is_conversation(value):
        yield name, to_json(value)
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            if name or key not in COMPANIONS:
                yield from strings(item, f"{name}.{key}" if name else str(key), depth - 1)
    elif depth and isinstance(value, list):
        for item in value:
            yield from ((name, text) for _, text in strings(item, name, depth - 1))


def characters(value: Any) -> int:
    return sum(len(text) for _, text in strings(value))


def usual(record: Record) -> tuple[str, ...]:
    return _usual_among(tuple(record))


@functools.lru_cache(16)  # A file's records mostly have the same fields.
def _usual_among(fields: tuple[Any, ...]) -> tuple[str, ...]:
    keys = {str(key).strip().lower(): key for key in fields}
    return tuple(keys[name] for name in USUAL_FIELDS if name in keys)


def distinct(names: Iterable[str]) -> list[str]:
    """A table's columns. A second "text" becomes "text.1", as in pandas."""
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        found.append(f"{name}.{seen[name]}" if name and seen[name] else name)
        seen[name] += 1
    return found


def is_stamp(value: Any) -> bool:
    """A date, an address, a hash or the like."""
    return isinstance(value, str) and bool(_STAMP.fullmatch(value.strip()))


class FieldSurvey:
    """What some records hold in each field."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.values: dict[str, list[str]] = defaultdict(list)
        plain = set()
        for record in records:
            for name, text in strings(record):
                self.values[name].append(text)
                value = record.get(name)
                if isinstance(value, str) or is_conversation(value):
                    plain.add(name)
        texts = [name for name in self.values if not mostly(map(is_stamp, self._filled(name)))]
        unlabelled = [name for name in texts if not _LABEL.fullmatch(name)]
        #: The fields at the top that hold a string or a conversation, and are not named as labels.
        self.plain = [name for name in unlabelled if name in plain]
        first = self.plain or unlabelled
        # Labels, lists and nested fields are mostly about the text, unless they rival it in size.
        most = max((sum(map(len, self.values[name])) for name in first), default=0)
        #: The fields that may be the text.
        self.candidates = [n for n in texts if n in first or 0 < most < 2 * self._prose(n)]

    def obvious(self) -> str | None:
        """The only candidate, unless it holds numbers, codes or a few words over and over."""
        if len(self.candidates) != 1:
            return None
        name = self.candidates[0]
        values = self._filled(name)
        codes = mostly(map(_CODE.fullmatch, values))
        classes = len(values) > 10 * len(set(values)) and not self._prose(name)
        named_as_text = name in self.plain or name.rpartition(".")[2].lower() in USUAL_FIELDS
        return name if named_as_text and not (codes or classes) else None

    def rivals(self, name: str) -> list[str]:
        """The fields of prose beside which `name` looks like their label."""
        if name not in self.values or self.is_prose(name):
            return []
        least = _DWARFING * sum(map(len, self.values[name]))
        return [n for n in self.candidates if self.is_prose(n) and self._prose(n) > least]

    def is_prose(self, name: str) -> bool:
        return mostly(len(value) >= SENTENCE for value in self._filled(name))

    def _filled(self, name: str) -> list[str]:
        return [value for value in self.values[name] if value.strip()]

    def _prose(self, name: str) -> int:
        """The characters in values that are long or, outside labels, have several words."""
        by_words = not _LABEL.fullmatch(name)
        return sum(
            len(v) for v in self.values[name] if len(v) >= SENTENCE or (by_words and " " in v)
        )


def mostly(answers: Iterable[Any]) -> bool:
    return sum(1 if answer else -1 for answer in answers) > 0

"""A dataset's records -> documents: which field holds the text."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from imatrix.corpus.conversations import Conversation, is_conversation, parsed, read_conversation
from imatrix.corpus.streams import NoTextError
from imatrix.errors import TextError

#: A conversation, a text, or a text in pieces.
Document = Conversation | str | Iterator[str]

_CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
_USUAL_FIELDS = (*_CONVERSATION_FIELDS, "text", "content", "body")
# What may stand beside a conversation.
_COMPANIONS = ("tools", "functions", "system")
_LABEL = re.compile(
    r"(.*[_ ])?(id|uuid|url|source|title|name|path|lang|language|date|time|timestamp|author"
    r"|license|label|category|type|split|version|hash)",
    re.IGNORECASE,
)


class Fields:
    """Finds the documents in the records of one file."""

    def __init__(self, field: str | None) -> None:
        self._named = field
        self._inferred: str | None = None
        self._started = False

    def documents(self, records: Iterable[tuple[str, Any]]) -> Iterator[Document]:
        for place, record in records:
            if not isinstance(record, Mapping):
                yield from self._read(record, {}, place)
            elif inner := self._wrapped(record):
                yield from self.documents((f"{place}, item {n}", r) for n, r in enumerate(inner, 1))
            elif (field := self._choose(record, place)) is not None:
                value = _get(record, field)
                if field.lower() in _CONVERSATION_FIELDS and is_conversation(
                    turns := parsed(value)
                ):
                    value = turns
                yield from self._read(value, record, place)

    def _choose(self, record: Mapping[str, Any], place: str) -> str | None:
        """The field of `record` to read; None if the record is blank."""
        if self._named is not None:
            if _get(record, self._named) is _MISSING:
                raise self._refusal(f'{place} has no field "{self._named}"', record)
            return self._named
        if self._inferred in record:
            return self._inferred
        if usual := _usual(record):
            return next((key for key in usual if record[key] and not _is_null(record[key])), None)
        choices = _candidates(record)
        if len(choices) == 1 and not self._started:
            self._inferred = choices[0]
            return self._inferred
        if not choices and (not record or any(map(_is_null, record.values()))):
            return None
        raise self._refusal(f"{place} has no obvious text field", record)

    def _wrapped(self, record: Mapping[Any, Any]) -> list[Any] | None:
        """The records of a file such as {"version": 1, "data": [...]}."""
        if self._started or _usual(record):
            return None
        if self._named is not None and _get(record, self._named) is not _MISSING:
            return None
        lists = [
            value
            for key, value in record.items()
            if isinstance(value, list) and value and key not in _COMPANIONS
        ]
        if len(lists) == 1 and isinstance(lists[0][0], Mapping) and not _candidates(record):
            return lists[0]
        return None

    def _read(self, value: Any, record: Mapping[str, Any], place: str) -> Iterator[Document]:
        if _is_null(value):
            return
        if is_conversation(value):
            yield read_conversation(value, record, place)
        elif isinstance(value, str):
            yield value
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            yield from value
        else:
            kind = TextError if self._started else NoTextError
            raise kind(
                f"{place} holds {type(value).__name__}, not a text or a list of messages with "
                '"role" and "content"; remove it, or name another field with --field.'
            )
        self._started = True

    def _refusal(self, problem: str, record: Mapping[Any, Any]) -> TextError:
        names = ", ".join(f'"{str(key)[:40]}"' for key in list(record)[:12]) or "none"
        if self._started:
            return TextError(f"{problem} (it has {names}); mend or remove it, or use --field.")
        return NoTextError(f"{problem} (it has {names}); name the one to read with --field.")


_MISSING = object()


def _get(record: Any, field: str) -> Any:
    """A field, or a field inside a field: "article.body"."""
    if field in record:
        return record[field]
    outer, _, inner = field.partition(".")
    return _get(record[outer], inner) if isinstance(record.get(outer), Mapping) else _MISSING


def _usual(record: Mapping[str, Any]) -> list[str]:
    keys = {str(key).strip().lower(): key for key in record}
    return [keys[name] for name in _USUAL_FIELDS if name in keys]


def _candidates(record: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, value in record.items()
        if isinstance(key, str)
        and (isinstance(value, str) or is_conversation(value))
        and not (key in _COMPANIONS or _LABEL.fullmatch(key))
    ]


def _is_null(value: Any) -> bool:
    """pandas writes NaN for a missing text."""
    return value is None or (isinstance(value, float) and math.isnan(value))

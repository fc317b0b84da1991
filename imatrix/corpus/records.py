"""A dataset's records -> documents: which field holds the text."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from imatrix.corpus.conversations import Conversation, is_conversation, read_conversation
from imatrix.corpus.streams import NoTextError
from imatrix.errors import TextError

#: A conversation, a text, or a text in pieces.
Document = Conversation | str | Iterator[str]

_CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
_USUAL_FIELDS = (*_CONVERSATION_FIELDS, "text", "content", "body")
#: What may stand beside a conversation.
COMPANIONS = ("tools", "functions", "system")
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
            elif (field := self.choose(record, place)) is not None:
                yield from self._read(_get(record, field), record, f'{place}, field "{field}"')
            self._started = True

    def choose(self, record: Mapping[Any, Any], place: str) -> str | None:
        """The field of `record` to read; None if the record is blank."""
        if self._named is not None:
            if _get(record, self._named) is _MISSING:
                raise self._refusal(f'{place} has no field "{self._named}"', record)
            return self._named
        if self._inferred in record:
            return self._inferred
        keys = {str(key).strip().lower(): key for key in record}
        usual: list[str] = [keys[name] for name in _USUAL_FIELDS if name in keys]
        if filled := [key for key in usual if _is_document(record[key])]:
            return filled[0]
        if not record or (usual and not any(record[key] for key in usual)):
            return None
        choices = [key for key, value in record.items() if _is_document(value)]
        choices = [key for key in choices if not _LABEL.fullmatch(str(key))]
        if len(choices) != 1 or self._started:
            raise self._refusal(f"{place} has no obvious text field", record)
        self._inferred = choices[0]
        return self._inferred

    def _wrapped(self, record: Mapping[Any, Any]) -> list[Any] | None:
        """The records of a file such as {"version": 1, "data": [...]}."""
        if self._started or any(str(key).strip().lower() in _USUAL_FIELDS for key in record):
            return None
        if self._named is not None and _get(record, self._named) is not _MISSING:
            return None
        lists = [
            value
            for key, value in record.items()
            if isinstance(value, list) and value and key not in COMPANIONS
        ]
        texts = [k for k, v in record.items() if _is_document(v) and not _LABEL.fullmatch(str(k))]
        if len(lists) == 1 and not texts and isinstance(lists[0][0], Mapping):
            return lists[0]
        return None

    def _read(self, value: Any, record: Mapping[str, Any], place: str) -> Iterator[Document]:
        if is_conversation(value):
            yield read_conversation(value, record, place)
        elif isinstance(value, str):
            yield value
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            yield from value
        elif value is not None and value == value:  # pandas writes NaN for a missing text.
            kind = TextError if self._started else NoTextError
            raise kind(
                f"{place} is neither a text nor a list of messages but {type(value).__name__}; "
                "remove it, or name another field with --field."
            )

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


def _is_document(value: Any) -> bool:
    return (isinstance(value, str) and value != "") or is_conversation(value)

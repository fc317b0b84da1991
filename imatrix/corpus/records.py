"""A dataset's records -> documents."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from imatrix.corpus.ahead import Ahead
from imatrix.corpus.conversations import Conversation, is_conversation, parsed, read_conversation
from imatrix.corpus.fields import (
    COMPANIONS,
    CONVERSATION_FIELDS,
    Record,
    Survey,
    characters,
    is_stamp,
    usual,
)
from imatrix.corpus.notes import Notes, quoted
from imatrix.corpus.streams import NoTextError
from imatrix.errors import TextError

#: A conversation, a text, or a text in pieces.
Document = Conversation | str | Iterator[str]

# A field that is neither named nor usual is judged by this many records, or fewer large ones.
_JUDGED_RECORDS, _JUDGED_CHARACTERS = 256, 1 << 18
_MISSING = object()


class Fields:
    """Finds the documents in the records of one file, and leaves their fields in `notes`."""

    def __init__(self, named: Sequence[str], notes: Notes) -> None:
        self._named = named
        self._notes = notes
        self._survey = Survey([])
        self._inferred: str | None = None
        self._started = False
        #: The records that were read to judge by, and are still to be given.
        self.waiting: Sequence[Any] = ()

    def documents(self, records: Iterable[tuple[str, Any]]) -> Iterator[Document]:
        records = iter(records)
        for first in records:
            batch: Iterable[tuple[str, Any]] = [first]
            if self._in_doubt(first[1]):
                batch = self._judged(itertools.chain(batch, records))
            for place, record in batch:
                if not isinstance(record, Mapping):
                    yield from self._read(record, {}, place)
                elif inner := self._wrapped(record):
                    yield from self.documents(_items(inner, place))
                else:
                    for field in self._choose(record, place):
                        yield from self._read_field(field, record, place)

    def _in_doubt(self, record: Any) -> bool:
        if self._named or self._started or self._inferred or not isinstance(record, Mapping):
            return False
        return all(is_stamp(record[key]) for key in usual(record)) and not self._wrapped(record)

    def _judged(self, records: Iterator[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
        # A generator may fill one dict again and again.
        copies = ((place, dict(r) if isinstance(r, dict) else r) for place, r in records)
        least = _JUDGED_CHARACTERS // _JUDGED_RECORDS
        ahead = Ahead(copies, lambda item: max(characters(item[1]), least), _JUDGED_CHARACTERS)
        self.waiting = ahead.items
        self._survey = Survey(record for _, record in ahead.items if isinstance(record, Mapping))
        if not usual(dict.fromkeys(self._survey.candidates)):
            self._inferred = self._survey.obvious()
        return ahead

    def _choose(self, record: Record, place: str) -> list[str]:
        """The fields of `record` to read; none if the record is blank."""
        if present := [name for name in self._named if _get(record, name) is not _MISSING]:
            return present
        if not (self._named or self._inferred) and (keys := usual(record)):
            filled = [key for key in keys if not _is_blank(record[key])]
            return sorted(filled, key=lambda key: is_stamp(record[key]))[:1]
        candidates = Survey([record]).candidates
        if self._inferred:
            if rivals := [name for name in candidates if name not in self._survey.values]:
                raise self._refusal(f"{place} has a second text field", [self._inferred, *rivals])
            if _get(record, self._inferred) is not _MISSING:
                return [self._inferred]
        if not candidates and (not record or any(map(_is_null, record.values()))):
            return []
        if not candidates and (self._named or self._started or self._survey.candidates):
            self._notes.warn("Leaving out records without a text field,", f"first at {place}.")
            return []
        if self._named:
            raise self._refusal(f"{place} has no field {quoted(self._named)}", record)
        if self._survey.candidates and not self._started:
            names = dict.fromkeys([*self._survey.candidates, *record])
            raise self._refusal(f"{place} has no obvious text field", names, "the records have")
        raise self._refusal(f"{place} has no obvious text field", record)

    def _wrapped(self, record: Record) -> list[Any] | None:
        """The records of a file such as {"version": 1, "data": [...]}."""
        if self._started or usual(record):
            return None
        if any(_get(record, name) is not _MISSING for name in self._named):
            return None
        lists = [v for key, v in record.items() if _is_table(v) and key not in COMPANIONS]
        if len(lists) != 1 or is_conversation(lists[0]):
            return None
        others = Survey([{key: value for key, value in record.items() if value is not lists[0]}])
        return lists[0] if self._named or not others.plain else None

    def _read_field(self, field: str, record: Record, place: str) -> Iterator[Document]:
        value = _get(record, field)
        if field.lower() in CONVERSATION_FIELDS and is_conversation(turns := parsed(value)):
            value = turns
        if not _is_blank(value):
            self._notes.fields.setdefault(field, False)
        if _is_table(value) and not is_conversation(value) and not usual({field: value}):
            self._started = True
            return Fields((), self._notes).documents(_items(value, place))
        return self._read(value, record, place)

    def _read(self, value: Any, record: Record, place: str) -> Iterator[Document]:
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

    def _refusal(self, problem: str, names: Iterable[Any], owner: str = "it has") -> TextError:
        problem += f" ({owner} {quoted(names) or 'none'})"
        if self._started:
            return TextError(f"{problem}; mend or remove it, or give a --field for each to read.")
        return NoTextError(f"{problem}; give a --field for each to read.")


def _items(records: list[Any], place: str) -> Iterator[tuple[str, Any]]:
    return ((f"{place}, item {number}", record) for number, record in enumerate(records, 1))


def _get(record: Any, field: str) -> Any:
    """A field, or a field inside a field: "article.body"."""
    if field in record:
        return record[field]
    outer, _, inner = field.partition(".")
    if isinstance(value := record.get(outer, _MISSING), Mapping):
        return _get(value, inner)
    return None if _is_null(value) else _MISSING


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], Mapping)


def _is_blank(value: Any) -> bool:
    return _is_null(value) or (isinstance(value, str | int | list | tuple | dict) and not value)


def _is_null(value: Any) -> bool:
    """pandas writes NaN for a missing text."""
    return value is None or (isinstance(value, float) and math.isnan(value))

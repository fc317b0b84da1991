"""The documents in a dataset's records."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from imatrix.errors import TextError
from imatrix.options.text import TextOptions
from imatrix.text.chat import columns
from imatrix.text.chat.conversations import Conversation, is_conversation, read_conversation
from imatrix.text.chat.serialized import parsed
from imatrix.text.clips import MARKER, Clips, Column, Folder, media_columns
from imatrix.text.faults import NoTextError, Notices, RecordError, named_fields, quoted
from imatrix.text.readers.fields import (
    COMPANIONS,
    CONVERSATION_FIELDS,
    SENTENCE,
    FieldSurvey,
    Record,
    characters,
    is_stamp,
    usual,
)
from imatrix.text.tokenizer import pieces

T = TypeVar("T")
#: Each record with its place in the file, for messages.
Records = Iterator[tuple[str, Any]]
#: A conversation, a record's text, a plain text file in pieces, or a record that cannot be used.
Document = Conversation | str | Iterator[str] | RecordError

# A field that is not plainly the text is judged by this many records, or fewer large ones.
_JUDGED_RECORDS = 256
_JUDGED_CHARACTERS = 1 << 18
_MISSING = object()


class Lookahead(Generic[T]):
    """Takes `items` until their sizes, of `least` or more each, fill `room`.

    Iterating gives them back, once. A failure to give an item is raised in its turn.
    """

    def __init__(self, items: Iterable[T], size: Callable[[T], int], room: int, least: int) -> None:
        self.items: deque[T] = deque()
        self._failure: Exception | None = None
        try:
            for item in items:
                self.items.append(item)
                room -= max(size(item), least)
                if room <= 0:
                    break
        except Exception as failure:
            self._failure = failure

    def __iter__(self) -> Iterator[T]:
        while self.items:
            yield self.items.popleft()
        if self._failure:
            raise self._failure


class RecordReader:
    """Finds the documents in the records of one file, and leaves their fields in `notices`."""

    def __init__(
        self, options: TextOptions, notices: Notices, folder: Folder | None = None
    ) -> None:
        """A record may name the images and sounds in `folder`."""
        self._mmproj = options.mmproj
        self._folder = folder
        self._spared = named_fields(options)
        self._named = options.fields
        self._columns = options.columns
        self._borrowed = options.borrowed
        self._notices = notices
        self._survey = FieldSurvey([])
        self._inferred: str | None = None
        self._started = False
        #: The records that were read to judge by, and are still to be given.
        self.waiting: Sequence[Any] = ()

    def documents(self, records: Iterable[tuple[str, Any]]) -> Iterator[Document]:
        records = ((place, self._with_columns(record, place)) for place, record in records)
        for first in records:
            batch: Iterable[tuple[str, Any]] = [first]
            if self._in_doubt(first[1]):
                batch = self._judged(itertools.chain(batch, records))
            for place, record in batch:
                try:
                    yield from self._record(record, place)
                except RecordError as error:
                    yield error.with_traceback(None)  # Its frames would keep the record in memory.

    def _with_columns(self, record: Any, place: str) -> Any:
        """With a `Column` for each that holds images or sounds, if they can be used."""
        found = media_columns(record, self._spared) if isinstance(record, Mapping) else None
        if found and not self._mmproj:
            detail = f"{place} has some in {quoted(found)}; give --mmproj the model's projector."
            self._notices.warn("Leaving out images and sound.", detail)
        return {**record, **found} if found and self._mmproj else record

    def _clips(self, record: Record) -> Clips | None:
        return Clips(record, self._folder) if self._mmproj else None

    def _text(self, text: str, record: Record, place: str) -> Document:
        if self._mmproj and any(isinstance(value, Column) for value in record.values()):
            return columns.captioned(text, place, Clips(record, self._folder))
        return text

    def _record(self, record: Any, place: str) -> Iterator[Document]:
        if isinstance(record, RecordError):
            yield record
        elif not isinstance(record, Mapping):
            yield from self._read(record, {}, place)
        elif layout := self._layout(record):
            self._started = True
            if conversation := columns.conversation(record, layout, place, self._clips(record)):
                for name in itertools.chain(*layout.values()):
                    if not _is_blank(record.get(name)):
                        self._notices.fields.setdefault(name, False)
                yield conversation
        elif inner := self._wrapped(record):
            yield from self.documents(_items(inner, place))
        elif self._columns:
            missing = [name for _, name in self._columns if name not in record]
            raise self._refusal(place, f"has no column {quoted(missing)}", record, "--column")
        elif (chosen := self._choose(record, place)) is None:
            yield RecordError(place, "has no text field", "add one, or remove it", grave=False)
        else:
            for field in chosen:
                yield from self._read_field(field, record, place)

    def _layout(self, record: Record) -> columns.Layout | None:
        """How its columns make a conversation, unless a field holds its document."""
        if self._columns:
            named = (name in record for _, name in self._columns)
            enough = any(named) if self._started else all(named)
            return columns.layout(record, self._columns) if enough else None
        if self._named or any(not _is_blank(record[key]) for key in usual(record)):
            return None
        return columns.layout(record)

    def _in_doubt(self, record: Any) -> bool:
        if self._started or self._inferred or not isinstance(record, Mapping):
            return False
        if self._borrowed and not self._wrapped(record):
            self._borrowed = False
            if not self._present(record) and (self._named or not self._layout(record)):
                self._named = ()
                self._columns = []
        if self._named or self._columns or self._layout(record):
            return False
        key = _usual_text(record)
        is_short = key and characters(record[key]) < SENTENCE and not is_conversation(record[key])
        if is_short and len(record) > 1:  # It may be the label of another field.
            return True
        return all(is_stamp(record[key]) for key in usual(record)) and not self._wrapped(record)

    def _judged(self, records: Records) -> Iterable[tuple[str, Any]]:
        # A generator may fill one dict again and again.
        copies = ((place, dict(r) if isinstance(r, dict) else r) for place, r in records)
        least = _JUDGED_CHARACTERS // _JUDGED_RECORDS
        ahead = Lookahead(copies, lambda item: characters(item[1]), _JUDGED_CHARACTERS, least)
        self.waiting = ahead.items
        judged = [record for _, record in ahead.items if isinstance(record, Mapping)]
        self._survey = FieldSurvey(judged)
        if 2 * sum(bool(self._layout(record)) for record in judged) > len(judged):
            self._started = True  # It is the first record that is odd.
        elif (key := _usual_text(judged[0])) and not is_stamp(judged[0][key]):
            if rivals := self._survey.rivals(key):
                place, _ = ahead.items[0]
                raise self._refusal(place, "has no obvious text field", [key, *rivals])
        elif not usual(dict.fromkeys(self._survey.candidates)):
            self._inferred = self._survey.obvious()
        return ahead

    def _present(self, record: Record) -> list[str]:
        return [name for name in self._named if _get(record, name) is not _MISSING]

    def _choose(self, record: Record, place: str) -> list[str] | None:
        """The fields of `record` to read: none if it is blank, and None if it has only labels."""
        if present := self._present(record):
            return present
        if not (self._named or self._inferred) and usual(record):
            key = _usual_text(record)
            return [key] if key else []
        candidates = FieldSurvey([record]).candidates
        if self._inferred:
            if rivals := [name for name in candidates if name not in self._survey.values]:
                raise TextError(
                    f"{place} has a second text field (it has {quoted([self._inferred, *rivals])})"
                    "; mend or remove it, or give a --field for each to read."
                )
            if _get(record, self._inferred) is not _MISSING:
                return [self._inferred]
        if not candidates and (not record or any(map(_is_null, record.values()))):
            return []
        if not candidates and (self._named or self._started or self._survey.candidates):
            return None
        if self._named:
            raise self._refusal(place, f"has no field {quoted(self._named)}", record)
        if self._survey.candidates and not self._started:
            record = dict.fromkeys([*self._survey.candidates, *record])
        raise self._refusal(place, "has no obvious text field", record)

    def _wrapped(self, record: Record) -> list[Any] | None:
        """The records of a file such as {"version": 1, "data": [...]}."""
        if self._started or usual(record) or self._layout(record) or self._present(record):
            return None
        lists = [v for key, v in record.items() if _is_table(v) and key not in COMPANIONS]
        if len(lists) != 1 or is_conversation(lists[0]):
            return None
        others = {key: value for key, value in record.items() if value is not lists[0]}
        return lists[0] if self._named or not FieldSurvey([others]).plain else None

    def _read_field(self, field: str, record: Record, place: str) -> Iterator[Document]:
        value = _get(record, field)
        if field.lower() in CONVERSATION_FIELDS and is_conversation(turns := parsed(value)):
            value = turns
        if not _is_blank(value):
            self._notices.fields.setdefault(field, False)
        if _is_table(value) and not is_conversation(value) and not usual({field: value}):
            self._started = True
            inner = RecordReader(TextOptions(mmproj=self._mmproj), self._notices, self._folder)
            return inner.documents(_items(value, place))
        return self._read(value, record, place)

    def _read(self, value: Any, record: Record, place: str) -> Iterator[Document]:
        if _is_null(value):
            return
        if is_conversation(value):
            turns = columns.with_chosen(value, record)
            yield read_conversation(turns, record, place, self._clips(record))
        elif isinstance(value, str):
            yield self._text(value, record, place)
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            yield from (self._text(text, record, place) for text in value)
        else:
            raise RecordError(
                place,
                f"holds {type(value).__name__}, not a text or a list of messages with "
                '"role" and "content"',
                "remove it, or name another field with --field",
            )
        self._started = True

    def _refusal(self, place: str, cause: str, names: Iterable[Any], flag: str = "") -> TextError:
        """A file's first record decides for the file, and a later one only for itself."""
        cause += f" (it has {quoted(names) or 'none'})"
        remedy = "give a --field for each to read, or --column user=NAME --column assistant=NAME"
        remedy = f"give {flag} one of those" if flag else remedy
        if self._started:
            return RecordError(place, cause, f"mend or remove it, or {remedy}")
        return NoTextError(f"{place} {cause}; {remedy}.")


def plain_text(documents: Iterable[Document]) -> Iterator[str]:
    """Their text in pieces, without a template. A record that cannot be used gives an empty one."""
    for document in documents:
        if isinstance(document, RecordError):
            yield ""
        elif isinstance(document, Conversation):
            yield MARKER.sub("", document.plain())
        else:
            yield from pieces(document)


def _usual_text(record: Record) -> str | None:
    """The first field of a usual name that holds anything, and if possible more than a stamp."""
    filled = [key for key in usual(record) if not _is_blank(record[key])]
    return min(filled, key=lambda key: is_stamp(record[key]), default=None)


def _items(records: list[Any], place: str) -> Records:
    return ((f"{place}, item {number}", record) for number, record in enumerate(records, 1))


def _get(record: Any, field: str) -> Any:
    """A field, or a field inside a field: "article.body"."""
    if field in record:
        return record[field]
    outer, _, inner = field.partition(".")
    value = record.get(outer, _MISSING)
    if isinstance(value, Mapping):
        return _get(value, inner)
    return None if _is_null(value) else _MISSING


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], Mapping)


def _is_blank(value: Any) -> bool:
    return _is_null(value) or (isinstance(value, str | int | list | tuple | dict) and not value)


def _is_null(value: Any) -> bool:
    """pandas writes NaN for a missing text."""
    return value is None or (isinstance(value, float) and math.isnan(value))

"""One file -> documents, whatever its format."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath

from imatrix.corpus import json_values
from imatrix.corpus.conversations import Conversation
from imatrix.corpus.notes import Notes
from imatrix.corpus.parquet import Table
from imatrix.corpus.records import Document, Fields
from imatrix.corpus.streams import Cursor, Disk, NoTextError, Pipe, decode, reading
from imatrix.corpus.tokenizer import pieces
from imatrix.options.text import TextOptions

_PACKED = (".gz", ".gzip", ".xz", ".bz2")
_JSON = (".json", ".jsonl", ".ndjson", ".jsonlines", ".jl")
# These keep the check quick where records are tiny, or hold mostly other things than text.
_CHECKED_RECORDS = 5000
_CHECKED_BYTES = 4 << 20
_LOOKS_LIKE_RECORDS = re.compile(r'\s*([\[{]\s*)+"')


class TextFile:
    """`label` is for messages, and its suffix tells JSON from plain text."""

    def __init__(self, store: Disk | Pipe, label: str, options: TextOptions, notes: Notes) -> None:
        self.store = store
        self.label = label
        self._options = options
        self.notes = notes
        #: About how much text there is; None for a pipe that has not ended.
        self.characters: float | None = store.size

    def documents(self) -> Iterator[Document]:
        return self._open(Fields(self._options.fields, self.notes))[0]

    def check(self, characters: int) -> None:
        """Read about that much text, so that faults show early, and estimate the rest."""
        fields = Fields(self._options.fields, self.notes)
        documents, share_read = self._open(fields)
        seen = 0
        blank = True
        for count, piece in enumerate(said(documents)):
            seen += len(piece)
            blank = blank and not piece.strip()
            share = share_read()
            read = (share or 0) * (self.store.size or 0)
            enough = seen >= characters or read > _CHECKED_BYTES or count > _CHECKED_RECORDS
            if enough and not fields.waiting:
                self.characters = seen / share if share else None
                return
        if blank:
            raise NoTextError(f"{self.label} has no text in it; give a file that has.")
        self.characters = seen

    def _open(self, fields: Fields) -> tuple[Iterator[Document], Callable[[], float | None]]:
        cursor = Cursor(self.store)
        name = PurePath(self.label.lower())
        suffix = PurePath(name.stem).suffix if name.suffix in _PACKED else name.suffix
        with reading(self.label):
            head = cursor.head()
        if head.startswith(b"PAR1\x15") or (head and name.suffix == ".parquet"):
            table = Table(cursor, self.label)
            return fields.documents(table.records()), table.share_read
        text = decode(cursor, self.label, self._options.encoding, self.notes)
        first = next(text)
        text = itertools.chain([first], text)
        # A .txt file is never second-guessed, unless --field says that there are records.
        open_to_doubt = not suffix or self._options.field is not None
        if suffix in _JSON or (open_to_doubt and _LOOKS_LIKE_RECORDS.match(first)):
            return fields.documents(json_values.values(text, self.label)), cursor.share_read
        return iter([_without_final_newline(text)]), cursor.share_read


def _without_final_newline(text: Iterable[str]) -> Iterator[str]:
    """As llama-imatrix reads a file."""
    held = ""
    for piece in filter(None, text):
        yield held + piece.removesuffix("\n")
        held = "\n" if piece.endswith("\n") else ""


def said(documents: Iterable[Document]) -> Iterator[str]:
    """Their text in pieces, without a template."""
    for document in documents:
        yield from [document.plain()] if isinstance(document, Conversation) else pieces(document)

"""One file -> documents, whatever its format."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath

from imatrix.errors import TextError
from imatrix.formats.hub_datasets import is_data
from imatrix.options.text import TextOptions
from imatrix.text import csv_rows, json_values, tables
from imatrix.text.conversations import Conversation
from imatrix.text.faults import Fault, Sample
from imatrix.text.notes import Notes
from imatrix.text.records import Document, Fields
from imatrix.text.streams import Cursor, NoTextError, Store, decode, reading
from imatrix.text.tokenizer import pieces

_PACKED = (".gz", ".gzip", ".xz", ".bz2", ".zst", ".zstd")
_JSON = (".json", ".jsonl", ".ndjson", ".jsonlines", ".jl")
_CSV = (".csv", ".tsv")
# These keep the check quick where records are tiny, or hold mostly other things than text.
_CHECKED_RECORDS = 5000
_CHECKED_BYTES = 4 << 20
_POINTERS = {
    rb"version https://git-lfs\.github\.com/spec/v1\r?\noid ": ("Git LFS", "git lfs pull"),
    rb"/annex/objects/[A-Z\d_]+-[s-]": ("git-annex", "git annex get"),
}
_LOOKS_LIKE_RECORDS = re.compile(r'\s*([\[{]\s*)+"')


class TextFile:
    """`label` is for messages, and its suffix tells JSON and CSV from plain text."""

    def __init__(self, store: Store, label: str, options: TextOptions, notes: Notes) -> None:
        self.store = store
        self.label = label
        self._options = options
        self.notes = notes
        #: About how much text there is; None for a pipe that has not ended.
        self.characters: float | None = store.size

    def documents(self, seed: int | None = None) -> Iterator[Document]:
        """With a `seed`, a file that can be read in any order is read in a random one."""
        return self._open(Fields(self._options, self.notes), seed)[0]

    def check(self, characters: int) -> None:
        """Read about that much text, so that faults show early, and estimate the rest."""
        fields, sample = Fields(self._options, self.notes), Sample()
        documents, share_read = self._open(fields)
        seen = 0
        blank = True
        for count, piece in enumerate(said(_sampled(documents, sample))):
            seen += len(piece)
            blank = blank and not piece.strip()
            share = share_read()
            read = (share or 0) * (self.store.size or 0)
            enough = seen >= characters or read > _CHECKED_BYTES or count > _CHECKED_RECORDS
            if enough and not fields.waiting:
                self.characters = seen / share if share else None
                break
        else:
            self.characters = seen
            if blank and not sample.skipped:
                raise NoTextError(f"{self.label} has no text in it; give a file that has.")
        sample.require_few(self._options.max_faulty, NoTextError)

    def _open(
        self, fields: Fields, seed: int | None = None
    ) -> tuple[Iterator[Document], Callable[[], float | None]]:
        cursor, options = Cursor(self.store), self._options
        name = PurePath(self.label.lower())
        suffix = PurePath(name.stem).suffix if name.suffix in _PACKED else name.suffix
        with reading(self.label):
            head = cursor.head()
        _refuse_pointer(head, self.label)
        if kind := tables.kind_of(head, name.suffix):
            table = tables.Table(cursor, self.label, kind, seed)
            return fields.documents(table.records()), table.share_read
        text = decode(cursor, self.label, options.encoding, self.notes)
        first = next(text)
        text = itertools.chain([first], text)
        named = [*options.fields, *(column for _, column in options.columns)]
        # A .txt file is never second-guessed, unless an option says that there are records.
        if suffix in _JSON or ((named or not suffix) and _LOOKS_LIKE_RECORDS.match(first)):
            return fields.documents(json_values.values(text, self.label)), cursor.share_read
        if suffix in _CSV or (named and not suffix):
            if header := csv_rows.find_header(first, suffix, named):
                rows = csv_rows.records(text, self.label, header)
                return fields.documents(rows), cursor.share_read
            if suffix:
                self.notes.inform(
                    "Reading CSV as plain text, since no column is plainly the text;",
                    f"--field can name one of {self.label}.",
                )
        return iter([_without_final_newline(text)]), cursor.share_read


def _refuse_pointer(head: bytes, label: str) -> None:
    """A folder can do without a picture that was never fetched, but not without its data."""
    for start, (tool, command) in _POINTERS.items():
        if re.match(start, head):
            error = TextError if is_data(PurePath(label).name) else NoTextError
            raise error(f"{label} is a {tool} pointer; fetch the file itself with `{command}`.")


def _sampled(documents: Iterable[Document], sample: Sample) -> Iterator[Document]:
    for document in documents:
        if isinstance(document, Fault):
            sample.add(document, usable=False)
        else:
            sample.add(document.loss if isinstance(document, Conversation) else None)
        yield document


def _without_final_newline(text: Iterable[str]) -> Iterator[str]:
    """As llama-imatrix reads a file."""
    held = ""
    for piece in filter(None, text):
        yield held + piece.removesuffix("\n")
        held = "\n" if piece.endswith("\n") else ""


def said(documents: Iterable[Document]) -> Iterator[str]:
    """Their text in pieces, without a template. A record that cannot be used gives an empty one."""
    for document in documents:
        if isinstance(document, Fault):
            yield ""
        elif isinstance(document, Conversation):
            yield document.plain()
        else:
            yield from pieces(document)

"""The documents of one file, whatever its format."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from imatrix.errors import TextError
from imatrix.options.text import TextOptions
from imatrix.text.clips import Folder
from imatrix.text.faults import FaultCount, NoTextError, Notices, named_fields
from imatrix.text.readers import csv_rows, json_values, tables
from imatrix.text.readers.records import Document, RecordReader, plain_text
from imatrix.text.readers.streams import ByteSource, Cursor, Disk, OpenFile, decode

#: The readers of records, in the order in which they are asked. Each has `SUFFIXES`, which mark a
#: dataset's data files, and `read(file)`, which gives (place, record) pairs, or None for a file
#: that is not in its format. A file that none of them takes is plain text.
FORMATS = (tables, json_values, csv_rows)

_SUFFIXES = [".txt", ".raw", *(suffix for reader in FORMATS for suffix in reader.SUFFIXES)]
_DATA = re.compile(
    r"(.*/)?(?!(readme|licen[cs]e|requirements|dataset_infos?|dataset_dict|state)\.)[^./][^/]*"
    rf"({'|'.join(map(re.escape, _SUFFIXES))})(\.(gz|xz|bz2|zstd?))?",
    re.IGNORECASE,
)
# These keep the check quick where records are tiny, or hold mostly other things than text.
_CHECKED_RECORDS = 5000
_CHECKED_BYTES = 4 << 20
_LARGEST_TEMPLATE = 1 << 20
_POINTERS = {
    rb"version https://git-lfs\.github\.com/spec/v1\r?\noid ": ("Git LFS", "git lfs pull"),
    rb"/annex/objects/[A-Z\d_]+-[s-]": ("git-annex", "git annex get"),
}


@dataclass(eq=False)
class TextFile:
    """`label` is for messages, and its suffix tells the format where the content does not."""

    store: ByteSource
    label: str
    options: TextOptions
    notices: Notices
    #: Where its records' images and sounds may lie.
    folder: Folder | None = None

    def __post_init__(self) -> None:
        #: About how much text there is; None for a pipe that has not ended.
        self.characters: float | None = self.store.size

    def documents(self, seed: int | None = None) -> Iterator[Document]:
        """With a `seed`, a file that can be read in any order is read in a random one."""
        return _documents(self._open(seed), RecordReader(self.options, self.notices, self.folder))

    def check(self, characters: int) -> None:
        """Read about that much text, so that faults show early, and estimate the rest."""
        file = self._open(None)
        reader = RecordReader(self.options, self.notices, self.folder)
        faults = FaultCount()
        seen = 0
        blank = True
        for count, piece in enumerate(plain_text(map(faults.counted, _documents(file, reader)))):
            seen += len(piece)
            blank = blank and not piece.strip()
            share = file.share_given or file.cursor.share_read()
            read = (share or 0) * (self.store.size or 0)
            enough = seen >= characters or read > _CHECKED_BYTES or count > _CHECKED_RECORDS
            if enough and not reader.waiting:
                self.characters = seen / share if share else None
                break
        else:
            self.characters = seen
            if blank and not faults.skipped:
                raise NoTextError(f"{self.label} has no text in it; give a file that has.")
        faults.require_few(self.options.max_faulty, NoTextError)

    def _open(self, seed: int | None) -> OpenFile:
        cursor = Cursor(self.store, self.label)
        for start, (tool, command) in _POINTERS.items():
            if re.match(start, cursor.head):
                # A folder can do without a picture that was never fetched, but not without data.
                error = TextError if is_data(PurePath(self.label).name) else NoTextError
                raise error(
                    f"{self.label} is a {tool} pointer; fetch the file itself with `{command}`."
                )
        text = decode(cursor, self.label, self.options.encoding, self.notices)
        return OpenFile(cursor, text, self.label, named_fields(self.options), self.notices, seed)


def read_template(name: str | None) -> str | None:
    """The chat template in the file of this name, if one is named."""
    if not name:
        return None
    from imatrix.text.chat.dialect import Program

    file = Disk(Path(name))
    if file.size > _LARGEST_TEMPLATE:
        raise TextError(f"{name} is too large for a chat template; give a .jinja file.")
    source = "".join(decode(Cursor(file, name), name, None, Notices(name)))
    if "{{" not in source:
        raise TextError(f"{name} is no chat template, since it prints nothing; give a .jinja file.")
    try:
        Program(source, {})
    except TextError as error:
        raise TextError(f"{name}: {error}.") from None
    return source


def is_data(name: str) -> bool:
    return bool(_DATA.fullmatch(name)) and "/." not in f"/{name}"


def _documents(file: OpenFile, reader: RecordReader) -> Iterator[Document]:
    for each in FORMATS:
        if records := each.read(file):
            return reader.documents(records)
    return iter([_without_final_newline(file.text)])


def _without_final_newline(text: Iterable[str]) -> Iterator[str]:
    """As llama-imatrix reads a file."""
    held = ""
    for piece in filter(None, text):
        yield held + piece.removesuffix("\n")
        held = "\n" if piece.endswith("\n") else ""

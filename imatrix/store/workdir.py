"""The one place for unfinished work: a folder with a lock, a manifest and the files that it owns.

Replacing the manifest commits a new state. Other files have names that are never used again, so an
older state stays whole until then. No file is removed that is not known to be ours. The format is
described in docs/formats.md.
"""

import contextlib
import dataclasses
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from imatrix.errors import FormatError
from imatrix.store import digests, documents, outputs
from imatrix.store.digests import Span
from imatrix.store.documents import Damaged
from imatrix.store.keys import Key

log = logging.getLogger(__name__)

FORMAT = "imatrix work"
VERSION = 1
MANIFEST = "state.json"
SPARE = "state.copy.json"  # With it, damage to the manifest costs none of the work that it lists.

_GENERATED = re.compile(r"(carry|earlier|inputs|part|sums|predictions)-[0-9a-f]{16}")


class Checksums(NamedTuple):
    """A file's size, and for each span that is finished its start, its length and its digest."""

    size: int
    spans: list[tuple[int, int, str]]


@dataclasses.dataclass(frozen=True)
class Record:
    """A piece of work, as far as it has got."""

    key: Key
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: dict[str, Checksums] = dataclasses.field(default_factory=dict)
    """Those in the folder that it owns, and that go with it."""
    outputs: dict[str, str] = dataclasses.field(default_factory=dict)
    """The digests of those that it has handed to the user, beside the folder."""


#: Gives the records of a folder that an earlier release wrote, or None for any other folder.
Migration = Callable[[Path], dict[str, Record] | None]


class WorkDir:
    def __init__(self, folder: Path, migration: Migration | None = None) -> None:
        """Only reads, and the folder need not exist. To change it, use `locked`."""
        self.folder = folder
        self._migration = migration
        self.records = self._read()

    @classmethod
    @contextlib.contextmanager
    def locked(
        cls, folder: Path, migration: Migration | None = None, owner: object = None
    ) -> Iterator[Self]:
        """The folder is made if need be, and goes again if it is left empty.

        `owner` is what a second run is told that it cannot have.
        """
        try:
            with outputs.output_folder(folder), outputs.locking(folder / MANIFEST, owner or folder):
                work = cls(folder, migration)
                try:
                    yield work
                finally:
                    work.sweep()
        finally:
            with contextlib.suppress(OSError):
                folder.rmdir()

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator[Self]:
        """For a run without an output, which leaves nothing to go on from."""
        with tempfile.TemporaryDirectory(prefix="imatrix-", dir=outputs.scratch_folder()) as folder:
            yield cls(Path(folder))

    def new_file(self, kind: str) -> Path:
        """An empty file, which lasts until the next `sweep` unless a record owns it."""
        path = self.folder / f"{kind}-{secrets.token_hex(8)}"
        assert _GENERATED.fullmatch(path.name)
        with outputs.on_disk(self.folder):
            path.touch()
        return path

    def checksums(self, name: str, spans: Sequence[Span] | None = None) -> Checksums:
        """Of a file that is finished, or else of its finished `spans`. Each is read only once."""
        known = {
            (start, length): digest
            for record in self.records.values()
            if name in record.files
            for start, length, digest in record.files[name].spans
        }
        path = self.folder / name
        with outputs.on_disk(self.folder), path.open("r+b") as file:
            os.fsync(file.fileno())
            size = file.seek(0, os.SEEK_END)
            spans = [(0, size)] if spans is None else spans
            new = [span for span in spans if span not in known]
            known.update(zip(new, digests.of_spans(path, new), strict=True))
        return Checksums(size, [(start, length, known[start, length]) for start, length in spans])

    def damaged(self, record: Record) -> list[str]:
        """The names of its files that are missing, or are not as they were saved."""
        return [
            name for name, sums in record.files.items() if not _agrees(self.folder / name, sums)
        ]

    def commit(self, name: str, record: Record | None) -> None:
        """Replaces a record, or drops it. The files that it alone owned are removed."""
        before = self._owned()
        records = {other: kept for other, kept in self.records.items() if other != name}
        if record:
            records[name] = record
        if records:
            plain = {each: vars(kept) | {"key": vars(kept.key)} for each, kept in records.items()}
            spare = self.folder / SPARE
            documents.write(self.folder / MANIFEST, FORMAT, VERSION, {"records": plain}, spare)
        elif self.records:
            _remove(self.folder / SPARE)
            _remove(self.folder / MANIFEST)
        self.records = records
        for file in before - self._owned():
            _remove(self.folder / file)

    def sweep(self, spared: Collection[str] = ()) -> None:
        """Removes those of our files that no record owns."""
        needed = self._owned().union(spared)
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if _GENERATED.fullmatch(path.name) and path.name not in needed:
                    _remove(path)

    def _owned(self) -> set[str]:
        return {name for record in self.records.values() for name in record.files}

    def _read(self) -> dict[str, Record]:
        causes = []
        for read in (self._manifest, self._spare):
            try:
                with documents.trusting():
                    records = read()
                    _require_within(records or {})
            except Damaged as cause:
                causes.append(cause)
                continue
            if records is not None:
                if causes:
                    log.info("%s is damaged, so its copy is used.", self.folder / MANIFEST)
                return records
        if causes:
            raise FormatError(
                f"{self.folder} is damaged, or another program's ({causes[0]}); choose another "
                "output, or to start afresh move that folder away, with any files that it made."
            )
        return {}

    def _manifest(self) -> dict[str, Record] | None:
        migrated = self._migration(self.folder) if self._migration else None
        return _parsed(self.folder / MANIFEST) if migrated is None else migrated

    def _spare(self) -> dict[str, Record] | None:
        return _parsed(self.folder / SPARE)


def _parsed(path: Path) -> dict[str, Record] | None:
    if not os.path.lexists(path):
        return None
    content = documents.verified(path, documents.parse(path), FORMAT, VERSION)
    return {name: _record(values) for name, values in content["records"].items()}


def _record(values: Mapping[str, Any]) -> Record:
    files = {
        name: Checksums(size, list(map(tuple, spans)))
        for name, (size, spans) in values["files"].items()
    }
    return Record(Key(**values["key"]), values["facts"], files, values["outputs"])


def _require_within(records: Mapping[str, Record]) -> None:
    """A folder may have come from anyone, and its files are ours to remove."""
    for record in records.values():
        for name in (*record.files, *record.outputs):
            parts = PurePosixPath(name).parts
            if not parts or ".." in parts or Path(name).anchor or "\\" in name:
                raise Damaged("it lists a file outside its folder")


def _agrees(path: Path, sums: Checksums) -> bool:
    spans = [(start, length) for start, length, _ in sums.spans]
    expected = [digest for _, _, digest in sums.spans]
    try:
        return path.stat().st_size == sums.size and digests.of_spans(path, spans) == expected
    except OSError:
        return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

"""A run's state in a work folder, OUTPUT.checkpoint, which docs/formats.md describes."""

import contextlib
import dataclasses
import logging
import time
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from imatrix.errors import ImatrixError, MismatchError
from imatrix.formats.model import ModelHeader
from imatrix.interrupts import uninterrupted
from imatrix.matrix import Entry, Imatrix
from imatrix.options.values import FilePath
from imatrix.pipeline.stats import ChunkStats
from imatrix.store import documents, migrations
from imatrix.store.digests import Span
from imatrix.store.documents import Damaged
from imatrix.store.keys import Key
from imatrix.store.migrations import RUN
from imatrix.store.outputs import beside, on_disk
from imatrix.store.workdir import Record, WorkDir

log = logging.getLogger(__name__)

Notes = TypeVar("Notes")

SHARE_OF_TIME = 0.02  # That saving may take.

_ARRAYS = {
    "matrix": ("squares", "sums", "counts"),
    "even": ("squares", "counts"),
    "odd": ("squares", "counts"),
}


@dataclasses.dataclass
class Pass:
    """Some chunks on their way through the windows, which have all got as far as the node `cut`."""

    chunks: int  # 0 for all that are left.
    digest: str  # Of its last chunk. Empty if any will do.
    graph: str
    cut: int = 0
    carry: str = ""  # The file of what its chunks carry there, in their order.
    stats: ChunkStats = dataclasses.field(default_factory=ChunkStats)

    def restarted(self, left_out: dict[int, str]) -> Self:
        return dataclasses.replace(self, cut=0, carry="", stats=ChunkStats(left_out=left_out))


@dataclasses.dataclass
class RunState:
    """How far a run has got."""

    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Chosen once, and kept.
    total: ChunkStats = dataclasses.field(default_factory=ChunkStats)  # Of the finished chunks.
    pending: Pass | None = None
    # The stage's own: its files in the checkpoint's folder by their roles, and its `notes`.
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    # Of the files that are still growing, the spans that are finished.
    spans: dict[str, list[Span]] = dataclasses.field(default_factory=dict)

    def take(self, step: Pass | ChunkStats) -> None:
        """A pass that has got further, or chunks that are finished."""
        if isinstance(step, Pass):
            self.pending = step
            return
        self.pending = None
        self.total.add(step)
        step.drop_sums()

    def restart_pass(self) -> None:
        """Forgets how far the pending pass has got, and all that its chunks carry."""
        self.files = {role: name for role, name in self.files.items() if not _is_carried(name)}
        if self.pending:
            self.pending = self.pending.restarted(self.pending.stats.left_out)

    def all_files(self) -> set[str]:
        return {*self.files.values(), self.pending.carry if self.pending else ""} - {""}


def _is_carried(name: str) -> bool:
    """Whether a file belongs to the pending pass, which can make it again."""
    return name.startswith(("carry-", "inputs-"))


class SaveTimer:
    """Spaces a run's saves by how long they take."""

    def __init__(self) -> None:
        self._not_before = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._not_before

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._not_before = started + (time.monotonic() - started) / SHARE_OF_TIME


class Checkpoint:
    """Unfinished work goes on if it has the run's key. Other work is refused, never replaced."""

    def __init__(self, work: WorkDir, key: Key, resume: bool | None = None) -> None:
        self.work = work
        self.folder = work.folder
        self.key = key
        self._text_changes: list[str] = []
        self.state = RunState()
        #: Whether the state on disk is this run's.
        self.saved = False
        #: The names of files that this run still needs, though no later one would.
        self.in_use: set[str] = set()
        if resume is not False and (record := work.records.get(RUN)):
            self._require_same_run(record.key)
            self._take_up(record)

    @classmethod
    @contextlib.contextmanager
    def of(
        cls,
        output: FilePath | None,
        key: Key,
        models: Sequence[ModelHeader],
        resume: bool | None = None,
    ) -> Iterator[Self]:
        """Beside the output. Without one, nothing is left when the block ends."""
        opening = WorkDir.temporary()
        if output is not None:
            opening = WorkDir.locked(
                beside(output, ".checkpoint"),
                lambda folder: migrations.checkpoint(folder, key, models),
                owner=output,
            )
        with opening as work:
            yield cls(work, key, resume)

    def refusal(self, difference: str | None = None) -> MismatchError:
        """By default for other tokens, with the changes that may explain them."""
        difference = difference or ", and with ".join(self._text_changes) or "another text"
        return MismatchError(
            f"{self.folder} is from an unfinished run with {difference}; repeat that run's "
            "command, or add --no-resume to drop its work."
        )

    def notes(self, kind: type[Notes]) -> Notes:
        """The stage's own state, as a dataclass that JSON can hold. It is saved with the rest."""
        notes = kind(**self.state.notes)
        self.state.notes = vars(notes)
        return notes

    def require_same_pass(self, digest: str, graph: str) -> None:
        """For a run of one pass, which cannot take more text. `digest` is of all its chunks."""
        pending = self.state.pending
        if (pending or self.state.total).digest not in ("", digest):
            raise self.refusal()
        if pending and pending.graph != graph:
            self.state.restart_pass()

    def save(self) -> None:
        uninterrupted(self._save)

    def new_file(self, kind: str) -> Path:
        """An empty one, which lasts until the next `tidy` unless the state or `in_use` names it."""
        return self.work.new_file(kind)

    def tidy(self) -> None:
        self.work.sweep(self.state.all_files() | self.in_use)

    def remove(self) -> None:
        self.work.commit(RUN, None)
        self.saved = False

    def _require_same_run(self, saved: Key) -> None:
        """The text is judged later, by its tokens."""
        if changes := list(self.key.without_text().differences(saved.without_text())):
            raise self.refusal(changes[0][1])
        self._text_changes = [difference for _, difference in self.key.differences(saved)]

    def _take_up(self, record: Record) -> None:
        damaged = self.work.damaged(record)
        try:
            for name in damaged:
                if not _is_carried(name):
                    raise Damaged(f"{name} is not as it was saved")
            with documents.trusting():
                self.state = self._loaded(record)
        except Damaged as cause:
            log.warning("%s is damaged (%s), so the run starts again.", self.folder, cause)
            return
        self.saved = True
        if damaged:
            log.warning("%s is damaged, so its pass is done again.", self.folder / damaged[0])
            self.state.restart_pass()

    def _loaded(self, record: Record) -> RunState:
        facts = record.facts
        with self._arrays(facts["sums"]) as arrays:
            state = RunState(dict(facts["settings"]), _unflatten(facts["total"], "total", arrays))
            if pending := facts["pending"]:
                stats = _unflatten(pending["stats"], "pass", arrays)
                state.pending = Pass(**{**pending, "stats": stats})
        state.files = dict(facts["files"])
        state.notes = dict(facts["notes"])
        if not state.all_files() <= record.files.keys():
            raise Damaged("it names a file that is not its own")
        return state

    @contextlib.contextmanager
    def _arrays(self, name: str | None) -> Iterator[Any]:
        if name is None:
            yield {}
            return
        try:
            with (self.folder / name).open("rb") as file, np.load(file) as arrays:
                yield arrays
        except (EOFError, RuntimeError, zipfile.BadZipFile, tokenize.TokenError, ImatrixError) as e:
            raise Damaged(e) from None

    def _save(self) -> None:
        state = self.state
        arrays: dict[str, Any] = {}
        facts: dict[str, Any] = {
            "settings": state.settings,
            "total": _flatten(state.total, "total", arrays),
            "pending": None,
            "files": state.files,
            "notes": state.notes,
            "sums": None,
        }
        if pending := state.pending:
            facts["pending"] = vars(pending) | {"stats": _flatten(pending.stats, "pass", arrays)}
        names = state.all_files()
        if arrays:
            sums = self.new_file("sums")
            with on_disk(self.folder), sums.open("wb") as file:
                np.savez(file, **arrays)
            facts["sums"] = sums.name
            names.add(sums.name)
        files = {name: self.work.checksums(name, state.spans.get(name)) for name in sorted(names)}
        self.work.commit(RUN, Record(self.key, facts, files))
        self.saved = True


def _flatten(stats: ChunkStats, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """What JSON can hold of them. The rest goes into `arrays`."""
    plain = {**vars(stats), "left_out": list(stats.left_out.items())}
    for part, fields in _ARRAYS.items():
        matrix: Imatrix = getattr(stats, part)
        entries = [[name, entry.per_head] for name, entry in matrix.items()]
        plain[part] = {"chunks": matrix.chunk_count, "entries": entries}
        for index, entry in enumerate(matrix.values()):
            arrays |= {f"{prefix}.{part}.{index}.{f}": getattr(entry, f) for f in fields}
    return plain


def _unflatten(plain: dict[str, Any], prefix: str, arrays: Any) -> ChunkStats:
    def matrix(part: str) -> Imatrix:
        entries = {}
        for index, (name, per_head) in enumerate(plain[part]["entries"]):
            found = {field: arrays[f"{prefix}.{part}.{index}.{field}"] for field in _ARRAYS[part]}
            entries[name] = Entry(found["squares"], found.get("sums"), found["counts"], per_head)
        return Imatrix(entries, chunk_count=int(plain[part]["chunks"]))

    parts = {part: matrix(part) for part in _ARRAYS}
    return ChunkStats(**{**plain, **parts, "left_out": dict(plain["left_out"])})

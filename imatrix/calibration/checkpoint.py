"""A run's state on disk: the folder OUTPUT.checkpoint, described in docs/formats.md.

Replacing one file, STATE, commits a new state. Other files have names that are never used again,
so that an older state stays whole until then. No file is removed that is not known to be ours.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from imatrix.calibration import migrations
from imatrix.calibration.state import Pass, RunState
from imatrix.calibration.stats import ChunkStats
from imatrix.errors import FormatError, ImatrixError, OutputError
from imatrix.formats.writing import beside, on_disk, replacing
from imatrix.interrupts import uninterrupted
from imatrix.matrix import Entry, Imatrix
from imatrix.options.values import FilePath

VERSION = 2
STATE = "state.npz"
_GENERATED = re.compile(r"(carry|earlier|inputs|part)-[0-9a-f]{16}")
_LISTABLE = re.compile(r"(carry|earlier|inputs|part)-[0-9a-f]+|earlier\.gguf")
_ARRAYS = {
    "matrix": ("squares", "sums", "counts"),
    "even": ("squares", "counts"),
    "odd": ("squares", "counts"),
}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        """Refuses a folder whose state cannot be read, since that may be somebody else's."""
        self.folder = folder
        self.header: dict[str, Any] = {}  # Of the state on disk. Empty if there is none.
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is in the way; move it, or choose another output.")
        with self.reading():
            if (folder / STATE).exists():
                with self._arrays() as arrays:
                    self.header = migrations.upgraded(json.loads(arrays["header"].tobytes()))
            elif (folder / migrations.REFINING_1).exists():
                self.header = migrations.from_refining_1(folder)
            else:
                return
            if (version := self.header["version"]) != VERSION:
                raise FormatError(
                    f"{folder} is a checkpoint of version {version}, and this imatrix knows none "
                    f"past {VERSION}; upgrade imatrix, or delete that folder to start afresh."
                )
            if not all(map(_LISTABLE.fullmatch, self.header["sizes"].keys())):
                raise ValueError("it lists a file that is not its own")
            self.header["identity"]["options"].keys()

    @classmethod
    def of(cls, output: FilePath) -> "Checkpoint":
        return cls(beside(output, ".checkpoint"))

    def load(self) -> RunState:
        header = self.header
        with self.reading(), self._arrays() as arrays:
            total = _unflatten(header["total"], "total", arrays)
            state = RunState(header["identity"], dict(header["settings"]), total)
            state.files, state.notes = dict(header["files"]), dict(header["notes"])
            for name in state.files.values():
                if not self._is_whole(name):
                    raise ValueError(f"{name!r} is not the file that was saved")
            # Without what its chunks carry, an unfinished pass is simply done again.
            if (pending := header["pending"]) and self._is_whole(pending["carry"]):
                stats = _unflatten(pending["stats"], "pass", arrays)
                state.pending = Pass(**{**pending, "stats": stats})
                range(state.pending.chunks, state.pending.cut)  # Both must be whole numbers.
            return state

    def save(self, state: RunState) -> None:
        uninterrupted(lambda: self._save(state))

    def _save(self, state: RunState) -> None:
        arrays: dict[str, Any] = {}
        pending = state.pending
        header = {
            **vars(state),
            "version": VERSION,
            "total": _flatten(state.total, "total", arrays),
            "pending": pending
            and vars(pending) | {"stats": _flatten(pending.stats, "pass", arrays)},
            "sizes": {},
        }
        with self._writing():
            for name in sorted(state.all_files()):
                with (self.folder / name).open("r+b") as file:
                    os.fsync(file.fileno())
                    header["sizes"][name] = file.seek(0, os.SEEK_END)
        text = json.dumps(header).encode()
        with replacing(self.folder / STATE) as path, path.open("wb") as file:
            np.savez(file, header=np.frombuffer(text, np.uint8), **arrays)
        self._supersede(json.loads(text), migrations.REFINING_1)

    def new_file(self, kind: str) -> str:
        """A name in the folder, which then exists."""
        with self._writing():
            return f"{kind}-{secrets.token_hex(8)}"

    def touch(self, kind: str) -> Path:
        """An empty file there, which lasts until the next `tidy` unless a state names it."""
        with self._writing():
            (path := self.folder / self.new_file(kind)).touch()
        return path

    def free_bytes(self) -> int:
        with self._writing():
            return shutil.disk_usage(self.folder).free

    def tidy(self, state: RunState | None = None) -> None:
        """Removes what neither `state` nor the saved one needs, and at last an empty folder."""
        needed = {*self.header.get("sizes", ()), *(state.all_files() if state else ())}
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if _GENERATED.fullmatch(path.name) and path.name not in needed:
                    path.unlink()
            if not state:
                self.folder.rmdir()

    def remove(self) -> None:
        if self.header:
            self._supersede({}, STATE, migrations.REFINING_1)
        self.tidy()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For work with what the folder holds: any fault in it is named as damage."""
        try:
            yield
        except FormatError:
            raise
        except (
            *(OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError),
            *(zipfile.BadZipFile, tokenize.TokenError, ImatrixError),
        ) as error:
            raise FormatError(
                f"{self.folder} is a damaged checkpoint, or another program's ({error}); move or "
                "delete that folder to start afresh."
            ) from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with on_disk(self.folder):
            self.folder.mkdir(exist_ok=True)
            yield

    @contextlib.contextmanager
    def _arrays(self) -> Iterator[Any]:
        if not (self.folder / STATE).exists():  # Refining's first version had none.
            yield {}
            return
        with (self.folder / STATE).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            yield arrays

    def _is_whole(self, name: str) -> bool:
        size, path = self.header["sizes"][name], self.folder / name
        return path.is_file() and size in (None, path.stat().st_size)

    def _supersede(self, header: dict[str, Any], *states: str) -> None:
        older, self.header = self.header, header
        unlisted = older.get("sizes", {}).keys() - header.get("sizes", {}).keys()
        for name in (*states, *unlisted):
            with contextlib.suppress(OSError):
                (self.folder / name).unlink()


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

"""Which files of a folder a release made, and from what: FOLDER/.imatrix (docs/formats.md).

A step is done in a folder of its own there. Its files are recorded first, and only then moved into
the release, so a file that the state does not know is never ours.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from imatrix.errors import FormatError, OutputError
from imatrix.formats import splits
from imatrix.formats.writing import on_disk, replacing
from imatrix.progress import Progress, Reporting

log = logging.getLogger(__name__)

FORMAT, VERSION = "imatrix release", 1
PRIVATE, STATE = ".imatrix", "state.json"

_WORK = re.compile(r"work-[0-9a-f]{32}")
_BLOCK = 8 << 20
_WORTH_A_BAR = 2 << 30


@dataclass(frozen=True, eq=False)
class Step:
    """A piece of work that is done again only if what it `depends` on changes."""

    key: str
    depends: Callable[[], object]
    """Gives JSON values. It may read a whole model, so it is called only when that is needed."""
    names: Sequence[str] = ()
    """The files that it is expected to put into the release."""
    nbytes: int = 0

    @cached_property
    def inputs(self) -> str:
        text = json.dumps([self.key, self.depends()], sort_keys=True, default=repr)
        return hashlib.sha256(text.encode()).hexdigest()[:32]


class Record(NamedTuple):
    inputs: str
    files: dict[str, str]  # Each one's SHA-256.
    facts: dict[str, Any]


class Inventory:
    def __init__(self, folder: Path, progress: Reporting = False) -> None:
        """Only reads. The folder need not exist."""
        self.folder, self.private, self._progress = folder, folder / PRIVATE, progress
        self.records: dict[str, Record] = {}
        self._digests: dict[str, str] = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.reading():
            self._read(json.loads((self.private / STATE).read_bytes()))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For work with what the state holds: any fault in it is named as damage."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as why:
            raise FormatError(
                f"{self.private / STATE} is damaged, or another program's ({why!s:.100}); choose "
                "another folder, or empty this one to start afresh."
            ) from None

    def _read(self, state: Any) -> None:
        if state["format"] != FORMAT:
            raise ValueError("it is other JSON")
        if (version := state["version"]) != VERSION:
            raise FormatError(
                f"{self.private / STATE} has version {version!r:.20}, and this imatrix knows none "
                f"past {VERSION}; upgrade imatrix, or choose another folder."
            )
        self._digests = dict(state["digests"].items())
        for key, step in state["steps"].items():
            if any(name in ("", "..") or Path(name).name != name for name in step["files"]):
                raise ValueError("it lists a file outside the release")
            files, facts = (dict(step[part].items()) for part in ("files", "facts"))
            self.records[key] = Record(step["inputs"], files, facts)

    def digest(self, path: Path) -> str:
        """A file's SHA-256. One that has not been touched since the last time is not read again."""
        try:
            status = path.stat()
            mark = f"{path.name} {status.st_size} {status.st_mtime_ns} {status.st_ino}"
            if mark not in self._digests:
                self._digests[mark] = self._hashed(path, status.st_size)
        except OSError as error:
            raise FormatError(f"{path} cannot be read: {error.strerror}; check it.") from None
        return self._digests[mark]

    def _hashed(self, path: Path, size: int) -> str:
        digest, shown = hashlib.sha256(), size >= _WORTH_A_BAR and self._progress
        with path.open("rb") as file, Progress(shown, f"Reading {path.name}", size, "B") as bar:
            while block := file.read(_BLOCK):
                digest.update(block)
                bar.advance(len(block))
        return digest.hexdigest()

    def is_done(self, step: Step) -> bool:
        record = self.records.get(step.key)
        if not record or record.inputs != step.inputs:
            return False
        return all(map(self.is_ours, record.files))

    def is_ours(self, name: str) -> bool:
        """Whether the file is there, and is still as a release made it."""
        made = [record.files[name] for record in self.records.values() if name in record.files]
        path = self.folder / name
        return bool(made) and path.is_file() and self.digest(path) in made

    def paths(self, step: Step) -> list[Path]:
        """Of a step that is done."""
        return [self.folder / name for name in self.records[step.key].files]

    def require_free(self, step: Step) -> None:
        """Refuses if somebody else's file has one of the step's names, split or not."""
        known = {name for record in self.records.values() for name in record.files}
        stems = set(map(splits.stem, step.names))
        with contextlib.suppress(OSError):
            for path in sorted(self.folder.iterdir()):
                alike = path.suffix == ".gguf" and splits.stem(path.name) in stems
                if (alike or path.name in step.names) and path.name not in known:
                    raise OutputError(
                        f"{path} is in the way, and no release in this folder made it; move it, "
                        "or choose another folder."
                    )

    def workspace(self, step: Step) -> Path:
        """Named after the inputs, so what an interrupted run left there is still good."""
        with on_disk(self.private):
            (folder := self.private / f"work-{step.inputs}").mkdir(exist_ok=True)
        return folder

    def bytes_begun(self, step: Step) -> int:
        """The disk that the step has taken already, and takes no second time."""
        with contextlib.suppress(OSError):
            if any(self.private.glob("work-*")):
                files = (self.private / f"work-{step.inputs}").rglob("*")
                found = [path.stat() for path in files if path.is_file()]
                # A model that is being written is a sparse file.
                return sum(min(s.st_size, 512 * getattr(s, "st_blocks", s.st_size)) for s in found)
        return 0

    def record(
        self, step: Step, facts: Mapping[str, Any], files: dict[str, str] | None = None
    ) -> None:
        plain = json.loads(json.dumps(facts), parse_constant=lambda _: None)  # JSON has no NaN.
        self.records[step.key] = Record(step.inputs, files or {}, plain)
        self._save()

    def publish(
        self, step: Step, files: Sequence[Path], facts: Mapping[str, Any] | None = None
    ) -> None:
        """Moves `files` into the release, in place of all that the step made before."""
        digests = {path.name: self.digest(path) for path in files}
        earlier = self.records[step.key].files if step.key in self.records else {}
        with on_disk(self.folder):
            for name in {**earlier, **digests}:
                self._vacate(name)
            self.record(step, facts or {}, digests)
            for path in files:
                path.replace(self.folder / path.name)
        shutil.rmtree(self.private / f"work-{step.inputs}", ignore_errors=True)

    def forget(self, key: str, name: str) -> None:
        """The file is the user's from now on."""
        if key in self.records:
            self.records[key].files.pop(name, None)

    def leftovers(self, keys: Collection[str]) -> list[str]:
        """The files that earlier releases made here in other steps than these."""
        others = (record for key, record in self.records.items() if key not in keys)
        return sorted(n for record in others for n in record.files if (self.folder / n).exists())

    def tidy(self, keep: Step) -> None:
        """At the end of a run: a mistyped command must not cost an unfinished run its work."""
        self._save()
        with contextlib.suppress(OSError):
            for path in self.private.iterdir():
                if _WORK.fullmatch(path.name) and path.name != f"work-{keep.inputs}":
                    shutil.rmtree(path)

    def remove_empty_workspaces(self) -> None:
        for path in self.private.glob("work-*"):
            with contextlib.suppress(OSError):
                path.rmdir()

    def _vacate(self, name: str) -> None:
        path = self.folder / name
        if self.is_ours(name):
            path.unlink()
        elif os.path.lexists(path):
            places = (self.private / f"changed-{number}" / name for number in itertools.count(1))
            place = next(each for each in places if not os.path.lexists(each))
            place.parent.mkdir(exist_ok=True)
            path.replace(place)
            log.warning("%s is not as the release made it, and was moved to %s.", path, place)

    def _save(self) -> None:
        steps = {key: record._asdict() for key, record in self.records.items()}
        state = {"format": FORMAT, "version": VERSION, "steps": steps, "digests": self._digests}
        with replacing(self.private / STATE) as file:
            file.write_text(json.dumps(state, indent=1) + "\n", "utf-8")

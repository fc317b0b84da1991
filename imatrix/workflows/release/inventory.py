"""Which files of a folder a release made, and from what: the work folder FOLDER/.imatrix.

A step is done in a folder of its own there. Its files are recorded first, and only then moved into
the release, so a file that no record lists is never ours.
"""

import contextlib
import itertools
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from imatrix.errors import OutputError
from imatrix.formats import splits
from imatrix.progress import Reporting
from imatrix.store import digests, migrations
from imatrix.store.digests import Stamp
from imatrix.store.keys import Key
from imatrix.store.outputs import on_disk
from imatrix.store.workdir import Record, WorkDir
from imatrix.units import byte_size
from imatrix.workflows.release.uploader import Destination

log = logging.getLogger(__name__)

PRIVATE = ".imatrix"

_WORKSPACE = re.compile(r"(step|work)-[0-9a-f]{32}")


@dataclass(eq=False)
class Step:
    """A piece of work that is done again only if its key changes."""

    name: str
    make_key: Callable[[], Key]
    """It may read a whole model, so it is called only when that is needed."""
    files: Sequence[str] = ()
    """Those that it is expected to put into the release. Their names are no part of its key."""
    nbytes: int = 0

    @cached_property
    def key(self) -> Key:
        return self.make_key()


class Inventory:
    """With a `destination`, a file that is there counts as made, though it is not here."""

    def __init__(
        self, work: WorkDir, progress: Reporting = False, destination: Destination | None = None
    ) -> None:
        self.work = work
        self.destination = destination
        self.folder = work.folder.parent
        self._progress = progress
        self._digests: dict[Stamp, str] = {}

    def digest(self, path: Path) -> str:
        """A file that is only moved is not read again."""
        stamp = Stamp.of(path)
        if stamp not in self._digests or not stamp.inode:
            self._digests[stamp] = digests.of_file(path, self._progress)
        return self._digests[stamp]

    def is_done(self, step: Step) -> bool:
        record = self.work.records.get(step.name)
        if not record or record.key != step.key:
            return False
        outputs = record.outputs.items()
        return all(
            self._holds(name, [digest]) or self._sent(name, digest) for name, digest in outputs
        )

    def is_ours(self, name: str) -> bool:
        """Whether the file is there, and is still as a release made it."""
        records = self.work.records.values()
        return self._holds(name, [each.outputs[name] for each in records if name in each.outputs])

    def facts(self, step: Step) -> dict[str, Any]:
        return self.work.records[step.name].facts

    def paths(self, step: Step) -> list[Path]:
        """Of the files that it made last."""
        record = self.work.records.get(step.name)
        return [self.folder / name for name in record.outputs] if record else []

    def require_free(self, step: Step) -> None:
        """Refuses if a file that is not this step's has one of its names, split or not."""
        own = {path.name for path in self.paths(step)}
        stems = set(map(splits.stem, step.files))
        for path in sorted(self.folder.glob("*")):
            alike = path.suffix == ".gguf" and splits.stem(path.name) in stems
            if path.name in own or not (alike or path.name in step.files):
                continue
            cause = "no release in this folder made it"
            if any(path.name in record.outputs for record in self.work.records.values()):
                cause = "an earlier release made it as another kind of file"
            raise OutputError(
                f"{path} is in the way, and {cause}; move it, or choose another folder."
            )

    def workspace(self, step: Step) -> Path:
        """Named after the key, so what an interrupted run left there is still good."""
        folder = self.workspace_of(step.key)
        with on_disk(self.work.folder):
            folder.mkdir(exist_ok=True)
        return folder

    def workspace_of(self, key: Key) -> Path:
        return self.work.folder / f"step-{key.digest()}"

    def bytes_begun(self, step: Step) -> int:
        """The disk that the step has taken already, and takes no second time."""
        return _used_bytes(self.workspace_of(step.key)) if self._workspaces() else 0

    def staged(self, step: Step) -> Path:
        """Where it makes its file. That takes its real name only when it is published."""
        return self.workspace(step) / f"staged{Path(step.files[0]).suffix}"

    def publish(
        self, step: Step, files: Sequence[Path], facts: Mapping[str, Any] | None = None
    ) -> None:
        """Moves `files` into the release, in place of all that the step made before."""
        names = _named_after(step.files[0], files)
        made = dict(zip(names, map(self.digest, files), strict=True))
        facts = {**(facts or {}), "bytes": sum(path.stat().st_size for path in files)}
        earlier = [path.name for path in self.paths(step)]
        with on_disk(self.folder):
            for name in dict.fromkeys([*earlier, *made]):
                self._vacate(name)
            self.work.commit(step.name, Record(step.key, facts, outputs=made))
            # A split model loads only once all of it is there.
            for path, name in reversed(list(zip(files, names, strict=True))):
                path.replace(self.folder / name)
        shutil.rmtree(self.workspace_of(step.key), ignore_errors=True)

    def bring_here(self, step: Step) -> list[Path]:
        """The files of a step that is done, under their present names. It may download them."""
        paths = self.paths(step)
        record = self.work.records[step.name]
        is_here = all(self._holds(name, [digest]) for name, digest in record.outputs.items())
        if is_here and not self.is_misnamed(step):
            return paths
        workspace = self.workspace(step)
        staged = [workspace / name for name in _named_after(self.staged(step).name, paths)]
        found = []
        for path, (name, digest) in zip(paths, record.outputs.items(), strict=True):
            if not self._holds(name, [digest]):
                assert self.destination
                path = self.destination.fetch(name, workspace)
            found.append(path)
        with on_disk(self.folder):
            for path, place in zip(found, staged, strict=True):
                path.replace(place)
        self.publish(step, staged, record.facts)
        return self.paths(step)

    def is_misnamed(self, step: Step) -> bool:
        paths = self.paths(step)
        return [path.name for path in paths] != _named_after(step.files[0], paths)

    def upload(self, steps: Mapping[Step, Sequence[Path]]) -> None:
        """The files of these steps, in place of those that the same steps uploaded before."""
        destination = self.destination
        assert destination
        files: dict[str, tuple[Path, str]] = {}
        stale = []
        records = {}
        for step, paths in steps.items():
            recorded = (
                self.work.records[step.name].outputs if step.name in self.work.records else {}
            )
            now = {path.name: recorded.get(path.name) or self.digest(path) for path in paths}
            files |= {path.name: (path, now[path.name]) for path in paths}
            name = f"{step.name} in {destination.name}"
            before = self.work.records[name].facts if name in self.work.records else {}
            stale += [file for file in before if self._sent(file, before[file])]
            if before != now:
                records[name] = Record(Key("upload 1"), now)
        destination.put(files, [file for file in stale if file not in files])
        for name, record in records.items():
            self.work.commit(name, record)

    def delete_uploaded(self, step: Step) -> None:
        """Only a file that is ours, and that the Hub has under the same hash."""
        for name, digest in self.work.records[step.name].outputs.items():
            if self._holds(name, [digest]) and self._sent(name, digest):
                with on_disk(self.folder):
                    (self.folder / name).unlink()

    def leftovers(self, wanted: Collection[str]) -> list[str]:
        """The files that earlier releases made here, other than these."""
        made = {name for record in self.work.records.values() for name in record.outputs}
        return sorted(n for n in made if n not in wanted and (self.folder / n).exists())

    def drop_unfinished(self) -> None:
        for folder in self._workspaces():
            shutil.rmtree(folder, ignore_errors=True)

    def tidy(self) -> None:
        """At the end of a run. Another command's work stays until that command has published it."""
        kept = 0
        for folder in self._workspaces():
            is_begun = any(map(migrations.has_checkpoint, folder.rglob("*.checkpoint")))
            if is_begun or any(folder.glob("staged*.gguf")):
                kept += _used_bytes(folder)
            else:
                shutil.rmtree(folder, ignore_errors=True)
        if kept:
            log.info(
                "%s keeps %s of another command's unfinished work. That command goes on with it, "
                "and --no-resume drops it.",
                self.work.folder,
                byte_size(kept),
            )

    def remove_empty_workspaces(self) -> None:
        for folder in self._workspaces():
            with contextlib.suppress(OSError):
                folder.rmdir()

    def set_aside(self, path: Path) -> None:
        """Frees the name of a file that someone has changed, and loses nothing."""
        place = self.free_place(path.name)
        with on_disk(self.folder):
            path.replace(place)
        log.warning("%s is not as the release made it, and was moved to %s.", path, place)

    def free_place(self, name: str) -> Path:
        places = (self.work.folder / f"changed-{n}" / name for n in itertools.count(1))
        place = next(each for each in places if not os.path.lexists(each))
        with on_disk(self.work.folder):
            place.parent.mkdir(exist_ok=True)
        return place

    def _workspaces(self) -> list[Path]:
        return [path for path in self.work.folder.glob("*") if _WORKSPACE.fullmatch(path.name)]

    def _holds(self, name: str, expected: Sequence[str]) -> bool:
        path = self.folder / name
        return bool(expected) and path.is_file() and self.digest(path) in expected

    def _sent(self, name: str, digest: str) -> bool:
        return self.destination is not None and self.destination.digest(name) == digest

    def _vacate(self, name: str) -> None:
        path = self.folder / name
        if self.is_ours(name):
            path.unlink()
        elif os.path.lexists(path):
            self.set_aside(path)


def _named_after(name: str, files: Sequence[Path]) -> list[str]:
    """For the same number of parts, if the files are a split model's."""
    if splits.count(files[0].name):
        return splits.part_names(splits.stem(name), len(files))
    return [f"{splits.stem(name)}.gguf" if splits.count(name) else name]


def _used_bytes(folder: Path) -> int:
    total = 0
    with contextlib.suppress(OSError):
        for path in filter(Path.is_file, folder.rglob("*")):
            status = path.stat()
            # A model that is being written is a sparse file.
            total += min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return total

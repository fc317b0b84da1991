"""The folder in which an unfinished evaluation keeps its chunks, so that it can go on."""

import contextlib
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from imatrix.errors import FormatError, OutputError
from imatrix.options.values import FilePath
from imatrix.stages.evaluate.records import Records
from imatrix.store import cache
from imatrix.store.keys import Key
from imatrix.store.outputs import on_disk, scratch_folder
from imatrix.store.workdir import Checksums, Record, WorkDir

log = logging.getLogger(__name__)

KEPT_DAYS = 14
_KIND = "evaluation"


def scratch_root(given: FilePath | None) -> Path:
    """By default our cache, which is this user's alone and outlasts a restart."""
    if given is not None:
        if not (Path(given).is_dir() and os.access(given, os.W_OK)):
            raise OutputError(f"{given} is no folder to write in; choose another --scratch-dir.")
        return Path(given).absolute()
    root = cache.entry(_KIND).parent
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    return root if root.is_dir() and os.access(root, os.W_OK) else scratch_folder()


class Workspace:
    """Runs with one base and one text share a work folder, in which each model has a journal."""

    def __init__(self, work: WorkDir, resume: bool) -> None:
        self.work = work
        self._resume = resume
        self._begun: set[str] = set()
        self._journals: dict[str, Records] = {}

    def file(self, key: Key) -> Path:
        """For records, which have checksums of their own. It lasts until `finish`."""
        name = key.digest()
        if name not in self._begun and not self._resume:
            self.work.commit(name, None)
        self._begun.add(name)
        if name not in self.work.records:
            path = self.work.new_file("predictions")
            self.work.commit(name, Record(key, files={path.name: Checksums(0, [])}))
        [file] = self.work.records[name].files
        return self.work.folder / file

    def journal(self, key: Key, record_bytes: int) -> Records:
        if (name := key.digest()) not in self._journals:
            self._journals[name] = Records.resume(self.file(key), {}, b"", record_bytes)
        return self._journals[name]

    def finish(self) -> None:
        for name in self._begun:
            self.work.commit(name, None)


@contextlib.contextmanager
def workspace(root: Path, key: Key, resume: bool) -> Iterator[Workspace]:
    _discard_abandoned(root)
    with contextlib.ExitStack() as stack:
        try:
            work = stack.enter_context(_private(root, key.digest()))
        except (OutputError, FormatError):  # Another run is at work there, so this one goes alone.
            work = stack.enter_context(_private(root, secrets.token_hex()))
        space = Workspace(work, resume)
        try:
            yield space
        except BaseException:
            if work.records:
                log.info("What is finished is kept; run the command again to go on from there.")
            raise
        space.finish()


def _private(root: Path, name: str) -> contextlib.AbstractContextManager[WorkDir]:
    """The root may be shared with other users."""
    folder = root / cache.entry(_KIND, name).name
    with on_disk(root):
        folder.mkdir(mode=0o700, exist_ok=True)
        if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
            raise OutputError(f"{folder} is another user's; choose another --scratch-dir.")
    return WorkDir.locked(folder)


def _discard_abandoned(root: Path) -> None:
    for folder in root.glob(f"{_KIND}-{'[0-9a-f]' * 20}"):
        with contextlib.suppress(OSError):
            used = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if time.time() - used > KEPT_DAYS * 86400:
                shutil.rmtree(folder)

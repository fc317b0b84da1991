"""The folder in which an unfinished evaluation keeps its chunks, so that it can go on."""

import contextlib
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from imatrix.engine import cache
from imatrix.errors import OutputError
from imatrix.evaluation.records import Records
from imatrix.formats.writing import claiming, on_disk, scratch_folder
from imatrix.options.values import FilePath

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
    """Runs with one base and one text share a folder, in which each model has a file."""

    def __init__(self, folder: Path, resume: bool) -> None:
        self.folder, self._resume = folder, resume
        self.finished = False
        self._files: dict[Path, Records] = {}

    def begin(self, path: Path) -> Path:
        """Removes what an earlier run left there, if this one is to start afresh."""
        if not self._resume and path not in self._files:
            with on_disk(path.parent):
                path.unlink(missing_ok=True)
        return path

    def keep(self, file: Records) -> Records:
        """The file lasts until the evaluation is finished."""
        self._files[file.path] = file
        return file

    def journal(self, key: str, record_bytes: int) -> Records:
        path = self.begin(self.folder / key)
        return self._files.get(path) or self.keep(Records.resume(path, {}, b"", record_bytes))

    def close(self) -> None:
        kept = False
        for path, file in self._files.items():
            with contextlib.suppress(OSError):
                if self.finished or not file.count:
                    path.unlink()
            kept |= path.exists()
        with contextlib.suppress(OSError):  # Another run's models may still be waiting in it.
            self.folder.rmdir()
        if kept:
            log.info("What is finished is kept; run the command again to go on from there.")


@contextlib.contextmanager
def workspace(root: Path, key: object, resume: bool) -> Iterator[Workspace]:
    _discard_abandoned(root)
    folder = root / cache.entry(_KIND, key).name
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(claiming(folder.with_suffix(".run")))
            with on_disk(root):
                folder.mkdir(mode=0o700, exist_ok=True)
            ours = not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid()
        except OutputError:
            ours = False
        if not ours:  # Another run is at work in it, so this one goes by itself.
            folder = root / cache.entry(_KIND, secrets.token_hex()).name
            with on_disk(root):
                folder.mkdir(mode=0o700)
        space = Workspace(folder, resume)
        stack.callback(space.close)
        yield space


def _discard_abandoned(root: Path) -> None:
    for folder in root.glob(f"{_KIND}-{'[0-9a-f]' * 20}"):
        with contextlib.suppress(OSError):
            used = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if time.time() - used > KEPT_DAYS * 86400:
                shutil.rmtree(folder)

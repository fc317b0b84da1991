"""Outputs: one run owns each at a time, and it replaces only a file of its kind, and only whole."""

import glob
import os
import secrets
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
import psutil

from imatrix.errors import OutputError
from imatrix.interrupts import uninterrupted
from imatrix.options.values import FilePath
from imatrix.units import byte_size

_NAME_BYTES = 255


class Kind(NamedTuple):
    """A kind of output, with the test that tells an existing file of that kind."""

    name: str
    recognizes: Callable[[Path], bool]


@contextmanager
def claiming(path: FilePath, kind: Kind, inputs: Iterable[FilePath] = ()) -> Iterator[None]:
    """Reserves an output for the block, unless writing it would fail or destroy something."""
    spare_inputs(path, inputs)
    with _writing(path):
        target = _target(path, None)
    with locking(target, path):
        with _writing(path):
            _target(path, kind)
        yield


@contextmanager
def claiming_all(
    outputs: Iterable[tuple[FilePath | None, Kind]], inputs: Sequence[FilePath]
) -> Iterator[None]:
    """For a command's several outputs. One that is None was not asked for."""
    taken = set()
    with ExitStack() as stack:
        for output, kind in outputs:
            if output is None:
                continue
            if "\0" not in os.fspath(output) and os.path.realpath(output) in taken:
                raise OutputError(f"{output} is named for two outputs; give each its own file.")
            stack.enter_context(claiming(output, kind, inputs))
            taken.add(os.path.realpath(output))
        yield


def spare_inputs(output: FilePath, inputs: Iterable[FilePath]) -> None:
    """Standard input counts as one, if it comes from a file."""
    if any(is_same_file(output, source) for source in (*inputs, "/dev/stdin")):
        raise OutputError(f"{output} is also an input; choose another output.")


@contextmanager
def locking(target: Path, shown: object) -> Iterator[None]:
    with _lock_if_free(target, shown) as locked:
        if not locked:
            raise OutputError(
                f"{shown} is being written by another run; wait for that, or choose another output."
            )
        yield


@contextmanager
def replacing(path: FilePath, kind: Kind | None = None) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block ends well.

    Only a file that has been claimed, or that lies in a folder of our own, needs no `kind`.
    """
    with _writing(path):
        target = _target(path, kind)
    # If the lock is taken, it is by the caller's claim, or by a run that we must leave alone.
    with _lock_if_free(target, path), replacing_together([[path]]) as [[temporary]]:
        yield temporary


@contextmanager
def replacing_together(sets: Sequence[Sequence[FilePath]]) -> Iterator[list[list[Path]]]:
    """As `replacing`, for claimed sets of files that are each opened by their first.

    That one is missing while the others change, so old and new files never load as one set.
    """
    moves: list[list[tuple[Path, Path]]] = []
    try:
        for paths in sets:
            moves.append([])
            for path in paths:
                with _writing(path):
                    target = _target(path, None)
                    temporary = target.with_name(f"{_prefix(target)}{secrets.token_hex(6)}.tmp")
                    moves[-1].append((temporary, target))
                    temporary.touch(exist_ok=False)
        with _writing(sets[0][0]):
            yield [[temporary for temporary, _ in each] for each in moves]
            for each in moves:
                for temporary, target in each:
                    _flush(temporary, target)
            uninterrupted(lambda: _move_all(moves))
    finally:
        for each in moves:
            for temporary, _ in each:
                with suppress(OSError):
                    temporary.unlink()


@contextmanager
def output_folder(path: FilePath) -> Iterator[Path]:
    """Makes the folder if it is new, and then takes it away again if it stays empty."""
    folder = Path(path)
    try:
        is_new = not folder.is_dir()
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise OutputError(f"{folder} is in the way; move it, or choose another output.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OutputError(
            f"{folder} cannot be made a folder: {cause}; choose another output."
        ) from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            if is_new:
                folder.rmdir()


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def free_bytes(path: Path) -> int:
    """On the disk that `path` is on, or would be."""
    return shutil.disk_usage(nearest_existing(path)).free


def require_room(
    path: Path, nbytes: int, what: object, remedy: str = "choose another output"
) -> None:
    if nbytes > (free := free_bytes(path)):
        raise OutputError(
            f"{what} needs {byte_size(nbytes)}, and the disk of {path} has {byte_size(free)} "
            f"free; make room, or {remedy}."
        )


@contextmanager
def on_disk(folder: Path) -> Iterator[None]:
    """For work on the files that a run keeps in `folder` while it is under way."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"The run cannot keep its state in {folder}: {error.strerror}; make room there."
        ) from error


def is_same_file(first: FilePath, second: FilePath) -> bool:
    with suppress(OSError, ValueError):
        return Path(first).samefile(second)
    return False


@contextmanager
def _lock_if_free(target: Path, shown: object) -> Iterator[bool]:
    lock = beside(target.with_name(f".{target.name}"), ".lock")
    with _writing(shown):
        descriptor = _locked(lock)
    if descriptor is None:
        yield False
        return
    try:
        # Only with the lock is it certain that their writer was killed. They may be large.
        with suppress(OSError):
            for leftover in target.parent.glob(f"{glob.escape(_prefix(target))}*.tmp"):
                leftover.unlink()
        yield True
    finally:
        with suppress(OSError):
            lock.unlink()
        os.close(descriptor)


def _locked(path: Path) -> int | None:
    """None if another has the lock. The system releases it however its process ends."""
    if sys.platform == "win32":
        with suppress(FileExistsError):
            return os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_TEMPORARY)
        return None
    import fcntl

    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        except OSError:  # Some network file systems have no locks.
            return descriptor
        with suppress(FileNotFoundError):  # Its last holder may just have removed it.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


def beside(output: FilePath, suffix: str) -> Path:
    """`output` with a suffix, and shortened if its name would then be too long."""
    name = os.fsencode(Path(output).name)
    if len(name) + len(suffix) > _NAME_BYTES:
        return Path(output).with_name(f"{Path(output).name[:48]}-{zlib.crc32(name):08x}{suffix}")
    return Path(f"{os.fspath(output)}{suffix}")


def scratch_folder() -> Path:
    """Where large temporary files go: on a disk, since the usual folder is often memory."""
    usual = Path(tempfile.gettempdir())
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    for folder in (usual, Path("/var/tmp"), platformdirs.user_cache_path()):
        real = folder.resolve()
        kind = next((kinds[place] for place in (real, *real.parents) if place in kinds), None)
        if kind not in ("tmpfs", "ramfs") and os.access(folder, os.W_OK):
            return folder
    return usual


@contextmanager
def _writing(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        raise OutputError(
            f"{path} cannot be written: {problem.strerror or problem}; "
            "make room or choose another output."
        ) from problem


def _target(path: FilePath, kind: Kind | None) -> Path:
    """The file that `path` stands for, unless that cannot or must not be replaced."""
    if "\0" in os.fspath(path):
        raise OutputError(f"{path!r} is not a file name; choose another output.")
    target = Path(os.path.realpath(path))  # A link stays a link.
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise OutputError(f"{path} is a folder; name a file to write.")
    if not target.parent.is_dir():
        raise OutputError(f"{path} cannot be written: its folder does not exist; create it.")
    if not target.exists():
        return target
    if not target.is_file():
        raise OutputError(f"{path} is a pipe or a device; name a file to write.")
    if not os.access(target, os.W_OK):
        raise OutputError(f"{path} is read-only; choose another output.")
    if kind and target.stat().st_size and not kind.recognizes(target):
        raise OutputError(
            f"{path} exists and is not {kind.name}, so it would be lost; choose another output, "
            "or delete that file."
        )
    return target


def _prefix(target: Path) -> str:
    """Of a target's temporary files. Long names may differ only after the part that is kept."""
    return f".{target.name[:48]}.{zlib.crc32(os.fsencode(target.name)):08x}."


def _flush(temporary: Path, target: Path) -> None:
    with temporary.open("r+b") as file:
        os.fsync(file.fileno())
    with suppress(OSError):  # There may be no old file, and some file systems have no modes.
        shutil.copymode(target, temporary)


def _move_all(sets: Sequence[Sequence[tuple[Path, Path]]]) -> None:
    for (first, first_target), *others in sets:
        if others:
            first_target.unlink(missing_ok=True)
        for temporary, target in others:
            temporary.replace(target)
        first.replace(first_target)
        # Makes the rename survive a power cut, where a folder can be opened (not on Windows).
        with suppress(OSError):
            folder = os.open(first_target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

"""Outputs that one run owns at a time, and that are replaced whole or not at all."""

import glob
import os
import platform
import secrets
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs
import psutil

from imatrix.errors import OutputError
from imatrix.options.values import FilePath

_NAME_BYTES = 255


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield an empty file beside `path`, which takes its place if the block ends well."""
    with _temporary(path) as (temporary, target):
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # There may be no old file, and some file systems have no modes.
            shutil.copymode(target, temporary)
        temporary.replace(target)
        # Makes the rename survive a power cut, where a folder can be opened (not on Windows).
        with suppress(OSError):
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


@contextmanager
def on_disk(folder: Path) -> Iterator[None]:
    """For work on the files that a run keeps in `folder` while it is under way."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"The run cannot keep its state in {folder}: {error.strerror}; make room there."
        ) from error


@contextmanager
def claiming(path: FilePath, inputs: Iterable[FilePath] = ()) -> Iterator[None]:
    """Reserves an output for the block, unless it is unwritable, an input or another run's."""
    spare_inputs(path, inputs)
    with _temporary(path) as (_, target):
        lock = beside(target.with_name(f".{target.name}"), ".lock")
        if (descriptor := _locked(lock)) is None:
            raise OutputError(
                f"{path} is being written by another run; wait for that, or choose another output."
            )
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
        os.close(descriptor)


def spare_inputs(output: FilePath, inputs: Iterable[FilePath]) -> None:
    if any(is_same_file(output, source) for source in inputs):
        raise OutputError(f"{output} is also an input; choose another output.")


@contextmanager
def claiming_all(outputs: Iterable[FilePath], inputs: Sequence[FilePath]) -> Iterator[None]:
    """For outputs that are no GGUF files, and so must not replace one."""
    taken = set()
    with ExitStack() as stack:
        for output in outputs:
            if "\0" not in os.fspath(output) and os.path.realpath(output) in taken:
                raise OutputError(f"{output} is named for two outputs; give each its own file.")
            stack.enter_context(claiming(output, inputs))
            taken.add(os.path.realpath(output))
            # With its value forgotten, an option takes the next model for its own.
            with suppress(OSError), Path(output).open("rb") as file:
                if file.read(4) == b"GGUF":
                    raise OutputError(
                        f"{output} is a GGUF file, which would be lost; name another output."
                    )
        yield


def is_same_file(first: FilePath, second: FilePath) -> bool:
    with suppress(OSError, ValueError):
        return Path(first).samefile(second)
    return False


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
def _temporary(path: FilePath) -> Iterator[tuple[Path, Path]]:
    """A new file that is gone after the block, and the file that `path` stands for."""
    if "\0" in os.fspath(path):
        raise OutputError(f"{path!r} is not a file name; choose another output.")
    try:
        target = Path(os.path.realpath(path))  # A link stays a link.
        if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise OutputError(f"{path} is a folder; name a file to write.")
        if target.exists() and not target.is_file():
            raise OutputError(f"{path} is a pipe or a device; name a file to write.")
        if target.exists() and not os.access(target, os.W_OK):
            raise OutputError(f"{path} is read-only; choose another output.")
        if not target.parent.is_dir():
            raise OutputError(f"{path} cannot be written: its folder does not exist; create it.")
        temporary = target.with_name(f"{_prefix(target)}{os.getpid()}.{secrets.token_hex(4)}.tmp")
        _discard_leftovers(target)
        try:
            temporary.touch(exist_ok=False)
            yield temporary, target
        finally:
            with suppress(OSError):
                temporary.unlink()
    except OSError as problem:
        raise OutputError(
            f"{path} cannot be written: {problem.strerror or problem}; "
            "make room or choose another output."
        ) from problem


def _prefix(target: Path) -> str:
    # With this machine's mark, since a process number means nothing on another.
    return f".{target.name[:48]}.{zlib.crc32(platform.node().encode()):08x}."


def _discard_leftovers(target: Path) -> None:
    """Those of a process that was killed while it wrote. They may be as large as a model."""
    prefix = _prefix(target)
    with suppress(OSError):
        for path in target.parent.glob(f"{glob.escape(prefix)}*.tmp*"):
            owner = path.name.removeprefix(prefix).partition(".")[0]
            if owner.isdecimal() and not psutil.pid_exists(int(owner)):
                path.unlink()

"""Loading and saving an imatrix in either format."""

import logging
from os import PathLike
from pathlib import Path

from imatrix.errors import FormatError, OptionError, OutputError
from imatrix.formats import dat_file, file_kinds, gguf_file, hub
from imatrix.formats.binary import Malformed, Room, cut_off, opened
from imatrix.formats.gguf_file import MAX_ENTRIES
from imatrix.formats.header import MAGIC
from imatrix.formats.names import bare_name
from imatrix.formats.shards import unfinished
from imatrix.matrix import Imatrix
from imatrix.store import migrations
from imatrix.store.outputs import beside, replacing

log = logging.getLogger(__name__)

ImatrixSource = Imatrix | str | PathLike[str]

_WRITERS = {"gguf": gguf_file.write, "dat": dat_file.write}
MAX_CHUNK_SIZE = 1 << 24


def load(path: str | PathLike[str], *, chunk_size: int | None = None) -> Imatrix:
    """Read a GGUF or .dat imatrix, local or as hf://OWNER/REPO/FILE.

    A .dat file does not record its chunk size: `chunk_size` gives it, and defaults to 512.
    """
    return load_into(Room(), path, chunk_size)


def load_into(room: Room, path: str | PathLike[str], chunk_size: int | None) -> Imatrix:
    """As `load`, but the result is good only until `room` is used again."""
    if chunk_size is not None and not 0 < chunk_size <= MAX_CHUNK_SIZE:
        raise OptionError(f"A chunk size must be from 1 to {MAX_CHUNK_SIZE}, not {chunk_size}.")
    path = hub.resolve(path, error=FormatError)
    with opened(path, FormatError, room) as reader:
        if reader.data[: len(MAGIC)] == MAGIC:
            matrix = gguf_file.read(reader, path)
            matrix.format = "gguf"
            return matrix
        if reader.size < len(MAGIC):
            raise cut_off("its header")
        if what := reader.impostor():
            raise Malformed(f"is not an imatrix: it is {what}")
        matrix = dat_file.read(reader, chunk_size or dat_file.CHUNK_SIZE)
    matrix.format = "dat"
    matrix.chunk_size_assumed = chunk_size is None
    # The format cannot say so, but a checkpoint stays only until its run has finished.
    if migrations.has_checkpoint(beside(path, ".checkpoint")):
        matrix.metadata["unfinished"] = [f"a run is unfinished after {matrix.chunk_count} chunks"]
    return matrix


def given(source: ImatrixSource, label: str = "The imatrix") -> tuple[Imatrix, str]:
    """The matrix that a caller gave or named, and what messages call it."""
    return (source, label) if isinstance(source, Imatrix) else (load(source), str(source))


def warn_if_unfinished(matrix: Imatrix, label: str) -> None:
    for phrase in unfinished(matrix.metadata):
        log.warning("In %s, %s; `imatrix collect --resume` finishes it.", label, phrase)


def format_of(path: str | PathLike[str], output_format: str | None = None) -> str:
    """The format that an output gets: the one asked for, or else the one that its suffix says."""
    if output_format is None:
        return "dat" if Path(path).name.lower().endswith(".dat") else "gguf"
    if output_format not in _WRITERS:
        raise OptionError(f"The output format must be gguf or dat, not {output_format!r}.")
    return output_format


def save(matrix: Imatrix, path: str | PathLike[str], output_format: str | None = None) -> None:
    """Write `matrix` whole or not at all. The same matrix always gives the same bytes."""
    write = _WRITERS[format_of(path, output_format)]
    try:
        _check(matrix)
        with replacing(path, file_kinds.IMATRIX) as temporary:
            write(matrix, [bare_name(name) for name in matrix.datasets], temporary)
    except (ValueError, TypeError) as problem:
        raise OutputError(f"{path} cannot hold this imatrix: {problem}.") from problem


def without_folders(matrix: Imatrix) -> Imatrix:
    """For publishing a file from any program. Only we know what is safe in our own metadata."""
    public = matrix.copy()
    public.datasets = [_public(name) for name in matrix.datasets]
    if sources := matrix.metadata.get("sources"):
        public.metadata["sources"] = [each | {"name": _public(each["name"])} for each in sources]
    return public


def names_folders(matrix: Imatrix) -> bool:
    public = without_folders(matrix)
    return (public.datasets, public.metadata) != (matrix.datasets, matrix.metadata)


def _public(datasets: str) -> str:
    """A .dat file joins several names with commas."""
    return ", ".join(map(bare_name, datasets.split(", ")))


def _check(matrix: Imatrix) -> None:
    if not matrix:
        raise ValueError("it has no entries")
    if len(matrix) > MAX_ENTRIES:
        raise ValueError(f"it has {len(matrix)} entries, where the limit is {MAX_ENTRIES}")
    for name, entry in matrix.items():
        if not name or "\0" in name:
            raise ValueError(f"{name!r} is not a tensor's name")
        if entry.squares.size == 0 or entry.counts.min() < 0:
            raise ValueError(f"{name!r} has no values, or a negative count")

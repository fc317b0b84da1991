"""A run's state on disk: the folder OUTPUT.checkpoint, described in docs/formats.md."""

import dataclasses
import json
import os
import shutil
import tokenize
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from imatrix.collection.streaming import Pending, discard_carries
from imatrix.collection.tally import Tally
from imatrix.errors import FormatError, ImatrixError, OutputError
from imatrix.formats import imatrices
from imatrix.formats.writing import replacing
from imatrix.matrix import Entry, Imatrix

VERSION = 1
STATE, EARLIER = "state.npz", "earlier.gguf"
_ARRAYS = {
    "matrix": ("squares", "sums", "counts"),
    "even": ("squares", "counts"),
    "odd": ("squares", "counts"),
}


@dataclasses.dataclass
class Checkpoint:
    identity: dict[str, Any]  # What must be the same for a run to go on from here.
    settings: dict[str, Any]  # What was decided automatically, and is kept.
    tally: Tally
    pending: Pending | None = None
    earlier: Imatrix | None = None  # What --in-file gave, since the output may replace that file.


def folder_for(output: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(output)}.checkpoint")


def exists(folder: Path) -> bool:
    return (folder / STATE).exists()


def save(folder: Path, checkpoint: Checkpoint) -> None:
    arrays: dict[str, Any] = {}
    pending = checkpoint.pending
    header = {
        "version": VERSION,
        "identity": checkpoint.identity,
        "settings": checkpoint.settings,
        "tally": _flatten(checkpoint.tally, "total", arrays),
        "pending": pending and {**vars(pending), "tally": _flatten(pending.tally, "pass", arrays)},
        "carry_bytes": pending and (folder / pending.carry).stat().st_size,
        "earlier": checkpoint.earlier is not None,
    }
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise OutputError(f"{folder} cannot be made: {error.strerror}; make room.") from error
    if checkpoint.earlier is not None:
        checkpoint.earlier.save(folder / EARLIER)
    with replacing(folder / STATE) as path, path.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    discard_carries(folder, {pending.carry} if pending else set())


def load(folder: Path) -> Checkpoint:
    afresh = "delete that folder to start afresh"
    try:
        with (folder / STATE).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if header["version"] != VERSION:
                raise FormatError(
                    f"{folder} is a checkpoint of version {header['version']}, and this imatrix "
                    f"knows only {VERSION}; upgrade imatrix, or {afresh}."
                )
            checkpoint = Checkpoint(
                dict(header["identity"]),
                dict(header["settings"]),
                _unflatten(header["tally"], "total", arrays),
            )
            if header["earlier"]:
                checkpoint.earlier = imatrices.load(folder / EARLIER)
            # Without what its chunks carry, an unfinished pass is simply done again.
            if pending := header["pending"]:
                carry = folder / Path(pending["carry"]).name
                if carry.is_file() and carry.stat().st_size == header["carry_bytes"]:
                    tally = _unflatten(pending["tally"], "pass", arrays)
                    checkpoint.pending = Pending(**{**pending, "carry": carry.name, "tally": tally})
            return checkpoint
    except FormatError:
        raise
    except (
        *(OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError),
        *(zipfile.BadZipFile, tokenize.TokenError, ImatrixError),
    ) as error:
        raise FormatError(f"{folder} is a damaged checkpoint ({error}); {afresh}.") from error


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _flatten(tally: Tally, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """What JSON can hold of a tally. The rest goes into `arrays`."""
    plain = {**vars(tally), "left_out": list(tally.left_out.items())}
    del plain["products"]
    for part, fields in _ARRAYS.items():
        matrix: Imatrix = getattr(tally, part)
        entries = [[name, entry.per_head] for name, entry in matrix.items()]
        plain[part] = {"chunks": matrix.chunk_count, "entries": entries}
        for index, entry in enumerate(matrix.values()):
            arrays |= {f"{prefix}.{part}.{index}.{f}": getattr(entry, f) for f in fields}
    return plain


def _unflatten(plain: dict[str, Any], prefix: str, arrays: Any) -> Tally:
    def matrix(part: str) -> Imatrix:
        entries = {}
        for index, (name, per_head) in enumerate(plain[part]["entries"]):
            found = {field: arrays[f"{prefix}.{part}.{index}.{field}"] for field in _ARRAYS[part]}
            entries[name] = Entry(found["squares"], found.get("sums"), found["counts"], per_head)
        return Imatrix(entries, chunk_count=int(plain[part]["chunks"]))

    parts = {part: matrix(part) for part in _ARRAYS}
    return Tally(**{**plain, **parts, "left_out": dict(plain["left_out"])})

"""A refining run's state on disk: the folder OUTPUT.checkpoint, described in docs/refining.md."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from imatrix.errors import FormatError
from imatrix.formats.writing import on_disk, replacing
from imatrix.quantizing.refine_jobs import Inputs, Outcomes

VERSION = 1  # Raise it with any change to the windows or the arithmetic, too.
STATE = "refining.json"
_OURS = re.compile(r"(part|carry|inputs)-[0-9a-f]{16}")


@dataclasses.dataclass
class State:
    identity: dict[str, Any]  # What must be the same for a run to go on from here.
    parts: list[str]  # The files that become the outputs, at their full size from the start.
    left_out: dict[int, str] = dataclasses.field(default_factory=dict)
    cut: int = 0  # The node of the graph that all chunks have reached.
    carry: str = ""  # The file of what they carry there.
    # For a weight that later nodes multiply by again, the file of its inputs so far.
    waiting: dict[str, str] = dataclasses.field(default_factory=dict)
    outcomes: Outcomes = dataclasses.field(default_factory=dict)  # Of the tensors in `parts`.

    @property
    def files(self) -> set[str]:
        return {*self.parts, self.carry, *self.waiting.values()} - {""}


def new_name(kind: str) -> str:
    """Never an older checkpoint's, which so stays whole until this one replaces it."""
    return f"{kind}-{secrets.token_hex(8)}"


def exists(folder: Path) -> bool:
    return (folder / STATE).exists()


def save(folder: Path, state: State) -> None:
    with on_disk(folder):
        for name in state.files:
            with (folder / name).open("r+b") as file:
                os.fsync(file.fileno())
        sizes = {name: (folder / name).stat().st_size for name in sorted(state.files)}
        with replacing(folder / STATE) as path:
            path.write_text(json.dumps({"version": VERSION, **vars(state), "sizes": sizes}))
        _discard(folder, state.files)


def load(folder: Path) -> State:
    with _trusting(folder):
        fields = json.loads((folder / STATE).read_bytes())
        if (version := fields.pop("version")) != VERSION:
            raise FormatError(
                f"{folder} is a checkpoint of version {version}, and this imatrix knows only "
                f"{VERSION}; use the imatrix that began it, or leave out --resume to start afresh."
            )
        sizes = fields.pop("sizes")
        state = State(**fields)
        state.left_out = {int(number): str(name) for number, name in state.left_out.items()}
        for name in state.files:
            if not _OURS.fullmatch(name) or (folder / name).stat().st_size != sizes[name]:
                raise ValueError(f"{name!r} is not the file that was saved")
        counts = [count for reasons in state.outcomes.values() for count in reasons.values()]
        if not all(isinstance(number, int) and number >= 0 for number in (state.cut, *counts)):
            raise ValueError("a count is no number")
        state.identity["options"].keys()
        return state


def save_inputs(folder: Path, inputs: Inputs) -> str:
    name = new_name("inputs")
    with on_disk(folder), (folder / name).open("wb") as file:
        np.savez(file, **inputs._asdict())
    return name


def add_inputs(folder: Path, name: str, later: Inputs) -> None:
    """Adds the saved inputs to `later`."""
    with _trusting(folder), (folder / name).open("rb") as file:
        arrays = np.load(file, allow_pickle=False)
        for field, array in later._asdict().items():
            array += arrays[field]


def tidy(folder: Path) -> None:
    """Removes what the saved state does not need, and the folder if that is everything."""
    with contextlib.suppress(OSError, FormatError):
        _discard(folder, load(folder).files if exists(folder) else set())
        folder.rmdir()


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / STATE).unlink()
    tidy(folder)


def _discard(folder: Path, keep: set[str]) -> None:
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name) and path.name not in keep:
            path.unlink()


@contextlib.contextmanager
def _trusting(folder: Path) -> Iterator[None]:
    try:
        yield
    except (
        *(OSError, EOFError, ValueError, LookupError, TypeError, AttributeError),
        *(RecursionError, zipfile.BadZipFile),
    ) as error:
        raise FormatError(
            f"{folder} is a damaged checkpoint ({error}); leave out --resume to start afresh."
        ) from error

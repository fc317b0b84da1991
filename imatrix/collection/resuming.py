"""Finds out how far an earlier attempt at a run has got."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imatrix.collection import checkpoint, identity
from imatrix.collection.checkpoint import Checkpoint
from imatrix.collection.options import FilePath
from imatrix.collection.tally import Chunk, Tally
from imatrix.errors import FormatError
from imatrix.formats.imatrices import load
from imatrix.matrix import Imatrix

log = logging.getLogger(__name__)

COMPLETE = ("end", "limit", "converged")


def starting_point(folder: Path | None, run: dict[str, Any], resume: bool) -> Checkpoint:
    """The checkpoint in `folder` if it is to be resumed, else an empty one."""
    if folder and checkpoint.exists(folder):
        if resume:
            found = checkpoint.load(folder)
            identity.require_same(found.identity, run, folder)
            log.info("Resuming after %d chunks.", found.tally.taken)
            return found
        warn_of_replacing(folder)
    return Checkpoint(run, {}, Tally())


def warn_of_replacing(folder: Path) -> None:
    log.warning(
        "%s holds an unfinished run, which this one will replace; to go on with it instead, "
        "press Ctrl-C and add --resume.",
        folder,
    )


def skip_finished(chunks: Iterator[Chunk], tally: Tally, folder: Path) -> None:
    """Takes the chunks that `tally` holds off `chunks`, which must be the same ones."""
    digest = ""
    for chunk in itertools.islice(chunks, tally.taken):
        digest = chunk.digest
    if digest != tally.digest:
        raise identity.refusal(folder, "another text")


def finished_output(
    output: FilePath, run: dict[str, Any], chunks: Iterator[Chunk]
) -> Imatrix | None:
    """The output, if it is the complete result of this run over these chunks."""
    try:
        found = load(output)
    except FormatError:
        return None
    notes = found.metadata.get("run", {})
    if notes.get("identity") != identity.digest(run) or notes.get("stopped") not in COMPLETE:
        return None
    last = next(itertools.islice(chunks, notes["taken"] - 1, None), None)
    same = last is not None and last.digest == notes["digest"]
    return found if same and (notes["stopped"] == "converged" or not any(chunks)) else None

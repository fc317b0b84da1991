"""From one file format to the other, with the importances unchanged."""

import logging
from os import PathLike

from imatrix.errors import MismatchError
from imatrix.formats import file_kinds
from imatrix.formats.heads import head_counts
from imatrix.formats.imatrices import ImatrixSource, format_of, load, warn_if_unfinished
from imatrix.formats.model import ModelHeader, read_model
from imatrix.matrix import HEAD_COUNTS, Imatrix, holds_experts, in_model_order
from imatrix.progress import Reporting
from imatrix.store.outputs import claiming

log = logging.getLogger(__name__)


def convert(
    source: ImatrixSource,
    output: str | PathLike[str],
    *,
    model: str | PathLike[str] | None = None,
    output_format: str | None = None,
    chunk_size: int | None = None,
    progress: Reporting = False,
) -> Imatrix:
    """Write `source` to `output`, and return it. `model` tells its experts and heads apart."""
    written_as = format_of(output, output_format)
    header = None if model is None else read_model(model, progress)
    with claiming(output, file_kinds.IMATRIX, header.paths if header else ()):
        if isinstance(source, Imatrix):
            matrix = source.copy()
            label = "the imatrix"
        else:
            matrix = load(source, chunk_size=chunk_size)
            label = str(source)
        if chunk_size and matrix.chunk_size_assumed:
            matrix.assume_chunk_size(chunk_size)
        elif chunk_size and matrix.chunk_size != chunk_size:
            log.warning("--ctx-size has no effect, since %s records its own.", label)
        warn_if_unfinished(matrix, label)
        if header:
            divide(matrix, header)
        matrix.save(output, written_as)
    if written_as == "dat":
        note_dat_losses(matrix)
    elif any(entry.matrices == 1 and holds_experts(name) for name, entry in matrix.items()):
        log.info(
            "Each tensor's experts stay end to end in one row, which quantizes the same; "
            "give the model with -m to tell them apart."
        )
    return matrix


def divide(matrix: Imatrix, model: ModelHeader) -> None:
    """Split, in place, the entries that hold experts or heads end to end, and record the heads."""
    names = in_model_order(matrix.keys() & model.tensors.keys())
    if not names:
        raise MismatchError(
            f"{model.paths[0]} has none of this imatrix's tensors; give the model that it is for."
        )
    for name in names:
        entry = matrix[name]
        tensor = model.tensors[name]
        expected = tensor.shape[0] * tensor.matrices
        if entry.squares.size != expected:
            raise MismatchError(
                f"{name} has {entry.squares.size} values in the imatrix, and {model.paths[0]} "
                f"needs {expected}; give the model that this imatrix is for."
            )
        if entry.matrices == 1 < tensor.matrices:
            matrix.entries[name] = entry.split(tensor.matrices, per_head=not holds_experts(name))
    if counts := {name: count for name, count in head_counts(model).items() if name in matrix}:
        matrix.metadata[HEAD_COUNTS] = matrix.metadata.get(HEAD_COUNTS, {}) | counts
    if strangers := in_model_order(matrix.keys() - model.tensors.keys()):
        log.warning(
            "%d entries, such as %s, have no tensor in %s, and stay as they are.",
            len(strangers),
            strangers[0],
            model.paths[0],
        )


def dat_losses(matrix: Imatrix) -> list[str]:
    """What `matrix` has and a .dat file cannot hold."""
    entries = matrix.values()
    size = matrix.chunk_size or 1
    has_heads = bool(matrix.metadata.get(HEAD_COUNTS)) or any(entry.per_head for entry in entries)
    record = matrix.metadata.keys() - {"neutral", HEAD_COUNTS}
    losses = {
        "the count of each expert": any(entry.has_experts for entry in entries),
        "the division into heads": has_heads,
        "the exact counts": any(entry.counts.max() % size for entry in entries),
        "the sums of x": any(entry.sums is not None for entry in entries),
        "which values are guesses": any(entry.guessed for entry in entries),
        "the chunk size": matrix.format != "dat",
        "the record of the model and the run": bool(record),
    }
    return [what for what, lost in losses.items() if lost]


def note_dat_losses(matrix: Imatrix) -> None:
    if losses := dat_losses(matrix):
        log.info("A .dat file keeps the importances, and loses: %s.", "; ".join(losses))

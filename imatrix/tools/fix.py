"""An imatrix from any tool -> one that quantizes a given model."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from imatrix.analysis import entry_shapes
from imatrix.errors import MismatchError
from imatrix.formats import file_kinds
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.model import ModelHeader, TensorInfo, read_model
from imatrix.matrix import Entry, Floats, Imatrix, holds_experts, in_model_order
from imatrix.progress import Reporting
from imatrix.store.outputs import claiming

# Weights that one converter fuses and another keeps apart. They all multiply the same input.
_FUSED = {"ffn_gate_up": ("ffn_gate", "ffn_up"), "attn_qkv": ("attn_q", "attn_k", "attn_v")}
_PARTS = re.compile(r"(.*\.)(\w+?)((?:_exps|_shexp)?\.weight)", re.DOTALL)
# What a graph calls a view of a weight, or its copy on a device.
_DECORATED = re.compile(r"(?:[^#]*#)?([^# ]*).*", re.DOTALL)


@dataclass(frozen=True)
class Change:
    tensor: str | None
    kind: str
    """metadata, renamed, reshaped, filled, removed, repaired or guessed."""
    message: str


@dataclass(frozen=True)
class Mended:
    imatrix: Imatrix
    changes: list[Change]


def fix(
    imatrix: ImatrixSource,
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    output_format: str | None = None,
    progress: Reporting = False,
) -> Mended:
    """Make a copy that quantizes `model` to every type, and save it if there is an `output`."""
    matrix, label = given(imatrix)
    header = read_model(model, progress)
    if why := entry_shapes.foreign_by_shapes(matrix, header):
        raise MismatchError(
            f"{label} cannot be mended for {header.paths[0]}: {why}; "
            "collect an imatrix from this model."
        )
    if matrix is imatrix:
        matrix = matrix.copy()
    changes = [Change(None, "metadata", f"mended: {flaw}") for flaw in matrix.flaws]
    matrix.flaws = []
    changes += _stack_experts(matrix, header)
    changes += _rename(matrix, header)
    changes += _complete(matrix, header)
    for name in in_model_order(matrix.keys() - matrix.neutral):
        changes += _repair(name, matrix[name])
        changes += _guess(name, matrix[name])
    if output is not None:
        files = [] if isinstance(imatrix, Imatrix) else [label]
        with claiming(output, file_kinds.IMATRIX, [*header.paths, *files]):
            matrix.save(output, output_format)
    return Mended(matrix, changes)


def guess_from(siblings: Floats) -> Floats:
    """A stand-in for an expert, from the importances of the others in its tensor.

    Experts that read the layer's input agree on which columns matter, and their mean is nearly
    as good as the truth. Where each has columns of its own, the mean is noise and does harm.
    """
    mean: Floats = siblings.mean(axis=0)
    if len(siblings) > 1:
        first, second = (np.log(siblings[half::2].mean(axis=0) + 1e-30) for half in (0, 1))
        if first.std() > 0 and second.std() > 0 and np.corrcoef(first, second)[0, 1] > 0.5:
            return mean
    return np.full_like(mean, mean.mean())


def _stack_experts(matrix: Imatrix, model: ModelHeader) -> Iterator[Change]:
    """Until April 2024 each expert was a tensor of its own, such as blk.0.ffn_up.3.weight."""
    for name in in_model_order(model.tensors.keys() - matrix.keys()):
        if "_exps." not in name:
            continue
        experts, columns = entry_shapes.wanted_shape(model.tensors[name])
        stacked = Entry(np.zeros((experts, columns)), None, np.zeros(experts, np.int64))
        sources = []
        for alias, expert in itertools.product((name, *_aliases(name)), range(experts)):
            source = alias.replace("_exps.", f".{expert}.")
            if source in matrix and matrix[source].squares.shape == (1, columns):
                single = matrix.entries.pop(source)
                stacked.squares[expert] = single.squares[0]
                stacked.counts[expert] = single.counts[0]
                sources.append(source)
        if sources:
            matrix.entries[name] = stacked
            message = f"stacked from {len(sources)} entries of single experts, such as {sources[0]}"
            yield Change(name, "renamed", message)


def _rename(matrix: Imatrix, model: ModelHeader) -> Iterator[Change]:
    """Gives tensors without an entry one that the file holds under another name."""
    strays: dict[str, str] = {}
    for name in in_model_order(matrix.keys() - model.tensors.keys()):
        strays.setdefault(_DECORATED.sub(r"\1", name, count=1), name)
    used = set()
    for name in in_model_order(model.tensors.keys() - matrix.keys()):
        # A view's entry is the tensor's own whatever its shape, which is mended afterwards.
        sources = [strays[name]] if name in strays else []
        sources += [
            strays[alias]
            for alias in _aliases(name)
            if alias in strays and entry_shapes.fits(matrix[strays[alias]], model.tensors[name])
        ]
        if sources:
            matrix.entries[name] = matrix[sources[0]].copy()
            used.update(sources)
            yield Change(name, "renamed", f"taken from {sources[0]}, which has the same input")
    for name in used:
        del matrix.entries[name]


def _aliases(name: str) -> Iterator[str]:
    if match := _PARTS.fullmatch(name):
        prefix, kind, suffix = match.groups()
        others = _FUSED.get(kind) or [fused for fused, parts in _FUSED.items() if kind in parts]
        yield from (prefix + other + suffix for other in others)


def _complete(matrix: Imatrix, model: ModelHeader) -> Iterator[Change]:
    """Leaves every tensor that may be quantized with an entry of its own shape."""
    needing = set(model.needing_entries())
    for name in in_model_order(needing | (matrix.keys() & model.tensors.keys())):
        tensor = model.tensors[name]
        if name not in matrix:
            matrix.entries[name] = _guessed(tensor, np.ones(1))
            yield Change(name, "filled", "had no entry; filled with ones")
            continue
        entry = matrix.entries[name] = entry_shapes.shaped(matrix[name], tensor)
        matrices, columns = entry_shapes.wanted_shape(tensor)
        if entry.squares.shape == (matrices, columns):
            continue
        was = f"had {entry.describe_shape()}"
        pieces, rest = divmod(entry.squares.size, columns)
        if not rest and (entry.matrices == 1 or entry.columns == columns):
            # The graph multiplied by the tensor in pieces, or an old tool summed its heads.
            pooled = entry.squares.reshape(pieces, columns).sum(axis=0, keepdims=True)
            rows = entry.counts.sum(keepdims=True) * (pieces // entry.matrices)
            whole = Entry(pooled, None, rows)
            matrix.entries[name] = whole if matrices == 1 else _guessed(tensor, whole.importance)
            yield Change(name, "reshaped", f"{was}; replaced by its mean over {columns} columns")
        elif name in needing:
            matrix.entries[name] = _guessed(tensor, np.ones(1))
            yield Change(name, "filled", f"{was}, which cannot fit; replaced by ones")
        else:
            del matrix.entries[name]
            yield Change(name, "removed", f"{was}, which cannot fit; the tensor needs no entry")


def _guessed(tensor: TensorInfo, importance: Floats) -> Entry:
    shape = entry_shapes.wanted_shape(tensor)
    per_head = shape[0] > 1 and not holds_experts(tensor.name)
    guess = np.broadcast_to(importance, shape).copy()
    return Entry(np.zeros(shape), None, np.zeros(shape[0], np.int64), per_head, guess)


def _repair(name: str, entry: Entry) -> Iterator[Change]:
    """Replaces what is not a positive number by a value from the same matrix."""
    importance = entry.importance
    good = np.isfinite(importance) & (importance > 0)
    if good.all():
        return
    alive = good.any(axis=1)
    for row in np.flatnonzero(alive & ~good.all(axis=1)):
        values = importance[row]
        sound = importance[row, good[row]]
        values[np.isnan(values) | (values < 0)] = np.median(sound)
        np.clip(values, sound.min(), sound.max(), out=values)  # Zeros rise, infinities fall.
    importance[~alive] = guess_from(importance[alive]) if alive.any() else 1
    # Heads share one count, so one of them cannot be marked as a guess.
    if not (entry.per_head and alive.any()):
        entry.counts[~alive] = 0
    entry.squares[~good] = (importance * entry.counts[:, None])[~good]
    if entry.sums is not None:
        entry.sums[~good] = 0
    if entry.guess is not None or not entry.counts[~alive].all():
        entry.guess = importance
    message = f"{(~good).sum()} of {good.size} values were zero, negative, NaN or infinite"
    yield Change(name, "repaired", message)


def _guess(name: str, entry: Entry) -> Iterator[Change]:
    importance = entry.importance
    seen = entry.counts > 0
    blank = ~seen & (importance == 1).all(axis=1)
    if seen.any() and blank.any():
        importance[blank] = guess_from(importance[seen])
        entry.guess = importance
        unseen = f"{blank.sum()} of {entry.matrices} experts were never seen"
        yield Change(name, "guessed", f"{unseen}; guessed from the rest")

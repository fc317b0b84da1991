"""The models that are to be written, and their files, which appear whole or not at all."""

import collections
import dataclasses
import glob
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from imatrix.engine.choice import Choice
from imatrix.errors import ImatrixError
from imatrix.formats import names, splits
from imatrix.formats.header import padded
from imatrix.formats.model import ModelHeader, read_model
from imatrix.ggml_types import FILE_TYPES, TENSOR_NAMES
from imatrix.options.recipe import Recipe
from imatrix.options.values import FilePath
from imatrix.store.outputs import is_same_file

log = logging.getLogger(__name__)

_GUESSED = 1024  # LLAMA_FTYPE_GUESSED


Keys = Mapping[str, str | bytes | float]  # An int is stored as uint32, and a float as float32.
Stored = bytes | float | tuple[str, ...] | tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Target:
    paths: Sequence[Path]  # One file, or one for each part.
    tensors: Sequence[Choice]  # Each one's type, in the order of writing, by the source's names.
    file_type: int | str  # Its number, or the name that the engine knows it by.
    keys: Mapping[str, bytes | int]  # For the header: what it records of the calibration.
    overrides: Mapping[str, Stored] = dataclasses.field(default_factory=dict)  # The rest.
    counts: Sequence[int] = ()  # Of each part's tensors, if it is not split as the source is.
    pruned: Sequence[int] = ()  # The layers that are left out.

    @property
    def nbytes(self) -> int:
        """The size of its files, less their headers."""
        return sum(map(padded_size, self.tensors))

    def parts(self, model: ModelHeader) -> list[list[Choice]]:
        """The tensors of each of its files."""
        if len(self.paths) == 1:
            return [list(self.tensors)]
        if self.counts:
            tensors = iter(self.tensors)
            return [list(itertools.islice(tensors, count)) for count in self.counts]
        return [[c for c in self.tensors if model.tensors[c.name].path == p] for p in model.paths]

    def split_keys(self, index: int) -> list[tuple[str, int]]:
        """In the order of the tool that splits so: llama-gguf-split, or llama-quantize."""
        if len(self.paths) <= 1:
            return []
        count = ("split.count", len(self.paths))
        total = ("split.tensors.count", len(self.tensors))
        rest = (total, count) if self.counts else (count, total)
        return [("split.no", index), *rest]


def target_for(
    model: ModelHeader,
    recipe: Recipe,
    choices: Sequence[Choice],
    output: FilePath | None,
    keys: Keys,
) -> Target:
    """Without an output, it has no paths. Parts are named after the output."""
    limit = recipe.split_max_size
    counts = splits.divide(map(padded_size, choices), limit) if limit else []
    paths = [] if output is None else [Path(output)]
    if output is not None and (recipe.keep_split or len(counts) > 1):
        stem = splits.stem(os.fspath(output))
        paths = list(map(Path, splits.part_names(stem, len(counts) or len(model.paths))))
    overrides = {
        key: value.encode(errors="replace") if isinstance(value, str) else value
        for key, value in (*keys.items(), *recipe.keys(model.metadata))
    }
    kind = file_type(model, recipe)
    return Target(paths, choices, kind, {}, overrides, counts, recipe.prune_layers)


def padded_size(choice: Choice) -> int:
    return padded(choice.nbytes)


def file_type(model: ModelHeader, recipe: Recipe) -> int | str:
    """A copy keeps its source's, which llama.cpp guesses from the tensors if it is not stated."""
    if recipe.type != "COPY":
        return recipe.for_engine().type
    if isinstance(stated := model.metadata.get("general.file_type"), int):
        return stated
    [(commonest, _)] = collections.Counter(t.type for t in model.tensors.values()).most_common(1)
    return FILE_TYPES.get(TENSOR_NAMES.get(commonest, ""), 0) | _GUESSED


def remove_other_splits(first: Path, inputs: Sequence[FilePath]) -> None:
    """Removes the very same model where it lies under that name in another number of files."""
    for other in other_splits(first):
        with suppress(OSError, ImatrixError):
            old = read_model(other)
            new = read_model(first)
            spared = any(is_same_file(p, kept) for p in old.paths for kept in (*inputs, *new.paths))
            if spared or old.nbytes != new.nbytes or old.fingerprint != new.fingerprint:
                continue
            for path in old.paths:
                path.unlink()
            log.info("Removed %s, which held this model split in another way.", other)


def other_splits(first: Path) -> list[Path]:
    """The models beside this one that have its name, but another number of parts."""
    if first.suffix != ".gguf":
        return []
    stem = splits.stem(first.name)
    alike = sorted(first.parent.glob(f"{glob.escape(stem)}*.gguf"))
    models = [path for path in alike if names.is_whole(path.name) and path.name != first.name]
    return [path for path in models if splits.stem(path.name) == stem]

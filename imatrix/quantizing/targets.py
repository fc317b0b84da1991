"""The models that are to be written, and their files, which appear whole or not at all."""

import collections
import dataclasses
import itertools
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from imatrix.engine.choice import Choice
from imatrix.errors import ModelError, OutputError
from imatrix.formats import names, splits
from imatrix.formats.header import padded
from imatrix.formats.model import ModelHeader, read_model
from imatrix.formats.writing import is_same_file, replacing
from imatrix.ggml_types import FILE_TYPES, TENSOR_TYPES
from imatrix.options.recipe import Recipe
from imatrix.options.values import FilePath

log = logging.getLogger(__name__)

_GUESSED = 1024  # LLAMA_FTYPE_GUESSED


Keys = Mapping[str, str | bytes | float]  # An int is stored as uint32, and a float as float32.


@dataclasses.dataclass(frozen=True)
class Target:
    paths: Sequence[Path]  # One file, or one for each part.
    tensors: Sequence[Choice]  # Each one's type, in the order of writing, by the source's names.
    file_type: int | str  # Its number, or the name that the engine knows it by.
    keys: Mapping[str, bytes | int]  # For the header: what it records of the calibration.
    overrides: Mapping[str, bytes | float] = dataclasses.field(default_factory=dict)  # The rest.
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
        count, total = ("split.count", len(self.paths)), ("split.tensors.count", len(self.tensors))
        rest = (total, count) if self.counts else (count, total)
        return [("split.no", index), *rest] if self.paths[1:] else []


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
    if output is not None and (recipe.keep_split or counts[1:]):
        stem = splits.stem(os.fspath(output))
        paths = list(map(Path, splits.part_names(stem, len(counts) or len(model.paths))))
    overrides = {
        key: value.encode(errors="replace") if isinstance(value, str) else value
        for key, value in (*keys.items(), *recipe.override_kv)
    }
    kind = file_type(model, recipe)
    return Target(paths, choices, kind, {}, overrides, counts, recipe.prune_layers)


def padded_size(choice: Choice) -> int:
    return padded(choice.nbytes)


def file_type(model: ModelHeader, recipe: Recipe) -> int | str:
    """A copy keeps its source's, which llama.cpp guesses from the tensors if it is not stated."""
    if recipe.type != "COPY":
        return recipe.type
    if isinstance(stated := model.metadata.get("general.file_type"), int):
        return stated
    [(commonest, _)] = collections.Counter(t.type for t in model.tensors.values()).most_common(1)
    name = next((name for name, number in TENSOR_TYPES.items() if number == commonest), "")
    return FILE_TYPES.get(name, 0) | _GUESSED


def remove_other_splits(first: Path, inputs: Sequence[FilePath]) -> None:
    """Removes what an earlier run wrote for the same output in another number of files."""
    stem = splits.stem(first.name)
    with suppress(OSError):
        for path in sorted(first.parent.iterdir()):
            if path.name == first.name or not names.is_whole(path.name):
                continue
            with suppress(ModelError):
                if splits.stem(path.name) == stem and first.suffix == ".gguf":
                    _remove_if_same(read_model(path), read_model(first), inputs)


def _remove_if_same(old: ModelHeader, new: ModelHeader, inputs: Sequence[FilePath]) -> None:
    def kind(model: ModelHeader) -> object:
        return model.lineage, model.tensors.keys(), model.metadata.get("general.file_type")

    spared = *inputs, *new.paths
    if kind(old) == kind(new) and not any(is_same_file(p, s) for p in old.paths for s in spared):
        for path in old.paths:
            path.unlink()
        log.info("Removed %s, which held this model split in another way.", old.paths[0])


@contextmanager
def output_folder(path: FilePath) -> Iterator[Path]:
    """Makes the folder if it is new, and then takes it away again if it stays empty."""
    folder = Path(path)
    try:
        is_new = not folder.is_dir()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OutputError(
            f"{folder} cannot be made a folder for the models: {cause}; choose another output."
        ) from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            if is_new:
                folder.rmdir()


@contextmanager
def staging(outputs: Sequence[Path], nbytes: int = 0) -> Iterator[list[Path]]:
    """Yields a temporary file for each output. They take the outputs' places if all ends well."""
    with ExitStack() as stack:
        files = [stack.enter_context(replacing(output)) for output in outputs]
        if (free := shutil.disk_usage(files[0].parent).free) < nbytes:
            others = f", with {len(outputs) - 1} more," if outputs[1:] else ""
            raise OutputError(
                f"{outputs[0]}{others} needs {nbytes / 1e6:,.0f} MB, and its disk has "
                f"{free / 1e6:,.0f} MB free; make room or choose another output."
            )
        yield files

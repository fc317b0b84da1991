"""The models that are to be written, and their files, which appear whole or not at all."""

import collections
import dataclasses
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from imatrix.engine.choice import Choice
from imatrix.errors import OutputError
from imatrix.formats import splits
from imatrix.formats.model import ModelHeader
from imatrix.formats.writing import replacing
from imatrix.ggml_types import FILE_TYPES, TENSOR_TYPES
from imatrix.options.recipe import Recipe
from imatrix.options.values import FilePath

_GUESSED = 1024  # LLAMA_FTYPE_GUESSED


@dataclasses.dataclass(frozen=True)
class Target:
    paths: Sequence[Path]  # One file, or one for each part of the source.
    tensors: Sequence[Choice]  # Each one's type, in the order of writing.
    file_type: int | str  # Its number, or the name that the engine knows it by.
    keys: Mapping[str, bytes | int]  # For the header, beside the source's.


def file_type(model: ModelHeader, recipe: Recipe) -> int | str:
    """A copy keeps its source's, which llama.cpp guesses from the tensors if it is not stated."""
    if recipe.type != "COPY":
        return recipe.type
    if isinstance(stated := model.metadata.get("general.file_type"), int):
        return stated
    [(commonest, _)] = collections.Counter(t.type for t in model.tensors.values()).most_common(1)
    name = next((name for name, number in TENSOR_TYPES.items() if number == commonest), "")
    return FILE_TYPES.get(name, 0) | _GUESSED


def output_paths(output: FilePath, model: ModelHeader, recipe: Recipe) -> list[Path]:
    """With `keep_split`, the parts that llama-quantize would write for this name."""
    if not recipe.keep_split:
        return [Path(output)]
    return list(map(Path, splits.part_names(splits.stem(os.fspath(output)), len(model.paths))))


@contextmanager
def staging(outputs: Sequence[Path], nbytes: int = 0) -> Iterator[list[Path]]:
    """Yields a temporary file for each output. They take the outputs' places if all ends well."""
    with ExitStack() as stack:
        files = [stack.enter_context(replacing(output)) for output in outputs]
        if (free := shutil.disk_usage(files[0].parent).free) < nbytes:
            raise OutputError(
                f"{outputs[0]} needs {nbytes / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB "
                "free; make room or choose another output."
            )
        yield files

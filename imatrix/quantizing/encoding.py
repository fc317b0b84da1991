"""Running llama.cpp's quantizer into files that appear whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.process import Remote
from imatrix.engine.recipe import Choice, Recipe
from imatrix.errors import EngineError, OutputError
from imatrix.formats.model import ModelHeader
from imatrix.formats.writing import replacing
from imatrix.matrix import Entry, Imatrix
from imatrix.progress import Progress, Reporting
from imatrix.quantizing import provenance
from imatrix.quantizing.choosing import QUANTIZER

_ENDING = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$")


def output_paths(output: str | os.PathLike[str], model: ModelHeader, recipe: Recipe) -> list[Path]:
    """With `keep_split`, the parts that llama-quantize would write for this name."""
    if not recipe.keep_split:
        return [Path(output)]
    return _parts(_ENDING.sub("", os.fspath(output)), len(model.paths))


@contextmanager
def staging(outputs: Sequence[Path], nbytes: int) -> Iterator[list[Path]]:
    """Yields a temporary file for each output. They take the outputs' places if all ends well."""
    with ExitStack() as stack:
        files = [stack.enter_context(replacing(output)) for output in outputs]
        if (free := shutil.disk_usage(files[0].parent).free) < nbytes:
            raise OutputError(
                f"{outputs[0]} needs {nbytes / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB "
                "free; make room or choose another output."
            )
        yield files


def encode(
    model: ModelHeader,
    recipe: Recipe,
    choices: Sequence[Choice],
    files: Sequence[Path],
    matrix: Imatrix | None,
    *,
    imatrix_name: str | None = None,
    threads: int,
    progress: Reporting = False,
    verbose: bool = False,
) -> None:
    """Write the quantized model into `files`, which come from `staging`."""
    keys: Mapping[str, bytes | int] = {}
    importances = None
    if matrix is not None:
        keys = provenance.keys(matrix, imatrix_name)
        importances = {c.name: as_read(matrix[c.name]) for c in choices if c.name in matrix}
    parts = _parts(str(files[0]), len(files)) if recipe.keep_split else []
    bar = Progress(progress, f"Quantizing to {recipe.type}", model.nbytes, unit="B")
    current = None

    def begin(name: str | None) -> None:
        nonlocal current
        if current:
            bar.advance(model.tensors[current].nbytes)
        current = name

    try:
        with bar, Remote(QUANTIZER, verbose=verbose, on_report=begin) as quantizer:
            quantizer.call("write", model.paths[0], files[0], recipe, importances, keys, threads)
            begin(None)
        for part, file in zip(parts, files, strict=False):
            part.replace(file)
    except EngineError as error:
        if "iostream" in str(error):  # All that C++ tells of a failed write.
            raise OSError("the disk is full, or the file is too large for it") from None
        where = f" at {current}" if current else ""
        raise EngineError(f"{model.paths[0]} could not be quantized{where}: {error}") from None
    finally:
        for part in parts:
            part.unlink(missing_ok=True)


def as_read(entry: Entry) -> NDArray[np.float32]:
    """The importances, rounded as when llama-quantize reads them from a saved file."""
    seen = entry.counts > 0
    values = entry.importance.astype(np.float32)
    squares, counts = entry.squares[seen], entry.counts[seen, None]
    values[seen] = squares.astype(np.float32) / counts.astype(np.float32)
    return values.ravel()


def _parts(prefix: str, count: int) -> list[Path]:
    return [Path(f"{prefix}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]

"""A model and an imatrix -> a quantized model."""

import contextlib
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from imatrix.analysis.suspects import Problem
from imatrix.checking import fitting
from imatrix.checking.choosing import choose_types, require_types
from imatrix.corpus.chunks import Corpus
from imatrix.engine.choice import Choice
from imatrix.errors import OptionError
from imatrix.formats import provenance
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.model import ModelHeader, read_model
from imatrix.formats.writing import claiming
from imatrix.matrix import Imatrix
from imatrix.options.catalog import OPTIONS, accepted, documented
from imatrix.options.declaring import flag
from imatrix.options.keywords import QuantizeKeywords
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.progress import Progress
from imatrix.quantizing import targets
from imatrix.quantizing.refine import Refinement, Refining, refining_options
from imatrix.quantizing.targets import Target
from imatrix.quantizing.vetting import vet
from imatrix.quantizing.writer import Writer, importances_of
from imatrix.workers.machine import Machine


@dataclass(frozen=True)
class Quantized:
    """What `quantize` wrote, or would write."""

    outputs: list[Path]
    """The files written: none after a dry run, several for a split model that stays split."""
    type: str
    tensors: list[Choice]
    source_bytes: int
    weights: int
    problems: list[Problem]
    """What `check` warns of."""
    seconds: float
    refinement: Refinement | None = None
    file_bytes: int | None = None
    """The size of the files, headers included. None after a dry run."""

    @property
    def nbytes(self) -> int:
        """The size of the tensors, without the header."""
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def fallbacks(self) -> list[Choice]:
        return [tensor for tensor in self.tensors if tensor.fallback_from]


@documented("quantize", "refine")
def quantize(
    model: FilePath,
    output: FilePath | None,
    type: str,
    *,
    imatrix: ImatrixSource | None = None,
    refine: bool = False,
    dry_run: bool = False,
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    **options: Unpack[QuantizeKeywords],
) -> Quantized:
    """Quantizes `model` to llama-quantize's `type`, once `check` has found no error.

    A dry run needs no output. `refine` runs the model over `files` and `texts`, or the built-in
    corpus, and lets later columns make up for the error of earlier ones. The options for text and
    for running a model belong to `refine`.
    """
    started = time.monotonic()
    keywords = accepted(options, "quantize", "refine")
    _refuse_mixing(keywords | {"files": files, "texts": texts}, refine, imatrix is not None)
    recipe = Recipe.take(keywords, type=type)
    if output is None and not dry_run:
        raise OptionError("There is no output; name one with -o, or ask for a --dry-run.")
    run = refining_options(keywords | {"output": output}) if refine else RunOptions.of(keywords)
    require_types(recipe, run.launch)
    corpus = Corpus(as_paths(files or ()), texts, run.text) if refine else None
    matrix, label = (None, "") if imatrix is None else given(imatrix)
    imatrix_file = None if matrix is imatrix else label
    header = read_model(model, run.progress)
    outputs = [] if dry_run or output is None else targets.output_paths(output, header, recipe)
    inputs = [*header.paths, *(corpus.paths if corpus else ()), *filter(None, [imatrix_file])]
    refinement = None
    with contextlib.ExitStack() as stack:
        for path in outputs:
            stack.enter_context(claiming(path, inputs))
        guided = refine or matrix is not None
        [choices] = choose_types(header, [recipe], with_imatrix=guided, launch=run.launch)
        problems = vet(header, recipe, choices, matrix, label, refine=refine, dry_run=dry_run)
        keys = {} if matrix is None else provenance.keys(matrix, imatrix_file)
        target = Target(outputs, choices, targets.file_type(header, recipe), keys)
        if outputs and corpus:
            refinement = Refining(header, recipe, target, corpus, run).execute()
        elif outputs:
            _write(header, target, matrix or Imatrix(), run, f"Quantizing to {recipe.type}")
        return Quantized(
            outputs=outputs,
            type=recipe.type,
            tensors=choices,
            source_bytes=header.nbytes,
            weights=sum(math.prod(tensor.shape) for tensor in header.tensors.values()),
            problems=problems,
            seconds=time.monotonic() - started,
            refinement=refinement,
            file_bytes=sum(path.stat().st_size for path in outputs) or None,
        )


def _refuse_mixing(keywords: dict[str, Any], refine: bool, has_imatrix: bool) -> None:
    if refine and has_imatrix:
        raise OptionError(
            "--refine collects its own importances from text, so it takes no --imatrix; "
            "leave one of them out."
        )
    for name, value in {} if refine else keywords.items():
        if (
            value is None
            or value is False
            or (name in OPTIONS and OPTIONS[name].serves("quantize"))
        ):
            continue
        shown = {"files": "-f", "texts": "texts"}.get(name, flag(name))
        raise OptionError(f"{shown} is only for refining; add --refine, or leave it out.")


def _write(
    model: ModelHeader, target: Target, matrix: Imatrix, options: RunOptions, title: str
) -> None:
    importances = {
        name: importances_of(matrix[name], tensor.shape[0])
        for name, tensor in model.tensors.items()
        if name in matrix and fitting.fits(matrix[name], tensor)
    }
    threads = options.threads or Machine.here().cores
    with (
        targets.staging(target.paths, sum(choice.nbytes for choice in target.tensors)) as files,
        Progress(options.progress, title, model.nbytes, unit="B") as bar,
        Writer(model, threads, options.launch, bar.advance) as writer,
    ):
        writer.lay_out([replace(target, paths=files)])
        writer.write([writer.job([choice.name], importances) for choice in target.tensors])

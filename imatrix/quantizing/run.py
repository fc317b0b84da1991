"""A model and an imatrix -> a quantized model."""

import logging
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imatrix.analysis.suspects import Problem
from imatrix.collection.options import Options
from imatrix.collection.resources import Machine
from imatrix.engine.recipe import Choice, Recipe
from imatrix.errors import MismatchError, OptionError
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.model import ModelHeader, read_model
from imatrix.formats.writing import check_writable
from imatrix.matrix import Imatrix
from imatrix.progress import Reporting
from imatrix.quantizing import encoding, fitting, refine_options
from imatrix.quantizing.checking import judge
from imatrix.quantizing.choosing import at_the_ends, choose_types
from imatrix.quantizing.refine import Refining
from imatrix.quantizing.refine_jobs import Refinement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized:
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


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    type: str,
    *,
    imatrix: ImatrixSource | None = None,
    refine: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Reporting = False,
    verbose: bool = False,
    **options: Any,
) -> Quantized:
    """Quantize `model` to llama-quantize's `type`, once `check` has found no error.

    `options`: `pure`, `tensor_type` ("PATTERN=TYPE" texts, or a mapping), `output_tensor_type`,
    `token_embedding_type`, `leave_output_tensor`, `allow_requantize` and `keep_split`.
    A dry run needs no output.

    `refine` runs the model over `files` and `texts`, or the built-in corpus, and lets later columns
    make up for the error of earlier ones. It takes `collect`'s options for the text, and `nextn`,
    `workers`, `max_memory`, `matmul` and `resume`.
    """
    started = time.monotonic()
    calibration = refine_options.take(options, refine, imatrix is not None)
    recipe = Recipe.of(type, **options)
    corpus, run = None, Options(threads=threads)
    if refine:
        corpus, run = refine_options.request(
            **calibration, output=output, threads=threads, progress=progress, verbose=verbose
        )
    if output is None and not dry_run:
        raise OptionError("There is no output; name one with -o, or ask for a --dry-run.")
    matrix, label = (None, "") if imatrix is None else given(imatrix)
    imatrix_file = None if matrix is imatrix else label
    header = read_model(model, progress)
    outputs = [] if dry_run or output is None else encoding.output_paths(output, header, recipe)
    texts = corpus.paths if corpus else []
    for path in outputs:
        check_writable(path, [*header.paths, *texts, *filter(None, [imatrix_file])])

    guided = refine or matrix is not None
    [choices] = choose_types(header, [recipe], with_imatrix=guided, verbose=verbose)
    problems = vet(header, recipe, choices, matrix, label, refine=refine, dry_run=dry_run)
    refinement = None
    if outputs and corpus:
        refinement = Refining(header, recipe, choices, outputs, corpus, run).execute()
    elif outputs:
        with encoding.staging(outputs, sum(choice.nbytes for choice in choices)) as files:
            encoding.encode(
                header,
                recipe,
                choices,
                files,
                matrix,
                imatrix_name=imatrix_file,
                threads=run.threads or Machine.here().cores,
                progress=progress,
                verbose=verbose,
            )
    weights = sum(math.prod(tensor.shape) for tensor in header.tensors.values())
    seconds = time.monotonic() - started
    return Quantized(
        outputs, recipe.type, choices, header.nbytes, weights, problems, seconds, refinement
    )


def vet(
    model: ModelHeader,
    recipe: Recipe,
    choices: Sequence[Choice],
    matrix: Imatrix | None,
    label: str,
    *,
    refine: bool = False,
    dry_run: bool = False,
) -> list[Problem]:
    """Refuses what would stop the quantizer, and warns of the rest. A dry run only warns."""
    # The quantizer gets the values and not the file, so the file's own keys do not matter.
    problems = [p for p in judge(matrix, model, [(recipe, choices)]) if p.kind != "metadata"]
    if refine:  # It gives every weight in the layers its importances.
        problems = [p for p in problems if p.kind != "missing" or at_the_ends(p.tensor or "")]
    again = next((choice for choice in choices if choice.requantized), None)
    if again and not recipe.allow_requantize:
        message = f"is {again.source} already; use a BF16 or F16 model, or --allow-requantize"
        problems.insert(0, Problem(again.name, "requantize", "error", message))

    errors = [problem for problem in problems if problem.severity == "error"]
    if not dry_run:
        if matrix is not None and (why := fitting.foreign_by_shapes(matrix, model)):
            raise MismatchError(
                f"{label} is not for {model.paths[0]}: {why}; collect an imatrix from this model."
            )
        if errors and matrix is not None and errors[0].kind not in ("requantize", "type"):
            raise MismatchError(f"{label} cannot quantize {model.paths[0]}: {_summed(errors)}")
        if errors:
            raise OptionError(f"{model.paths[0]} cannot be quantized: {_summed(errors)}")

    kinds = defaultdict(list)
    for problem in problems:
        if problem.severity != "note":
            kinds[problem.severity, problem.kind].append(problem)
    for (severity, _), alike in kinds.items():
        log.warning("%s%s", "a real run would fail: " * (severity == "error"), _summed(alike))
    _warn_of_idle_rules(recipe, choices)
    return problems


def _summed(problems: Sequence[Problem]) -> str:
    first = problems[0]
    others = len({problem.tensor for problem in problems if problem.kind == first.kind}) - 1
    more = f" (and {others} more like it)" if others else ""
    return ": ".join(filter(None, (first.tensor, first.message))) + f"{more}."


def _warn_of_idle_rules(recipe: Recipe, choices: Sequence[Choice]) -> None:
    for pattern, _ in recipe.tensor_types:
        try:
            if not any(re.search(pattern, choice.name) for choice in choices):
                log.warning("--tensor-type %s matches no tensor's name.", pattern)
        except re.error:
            pass  # C++ knows a few forms that Python does not.

"""Whether llama-quantize will succeed with an imatrix, and whether it will do well."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Unpack

from imatrix.analysis import entry_shapes, suspects
from imatrix.analysis.suspects import Problem
from imatrix.encode.tensor_types import (
    DEMANDING,
    at_the_ends,
    choose_types,
    require_types,
    requires_entry,
)
from imatrix.engine.choice import Choice
from imatrix.errors import ModelError
from imatrix.formats.imatrices import ImatrixSource, given
from imatrix.formats.merge import model_difference
from imatrix.formats.model import EMBEDDINGS, ModelHeader, read_model
from imatrix.ggml_types import UNCONVERTIBLE
from imatrix.matrix import Imatrix
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import CheckKeywords
from imatrix.options.recipe import Recipe
from imatrix.options.run import CommonOptions
from imatrix.options.values import FilePath

Plan = tuple[Recipe, Sequence[Choice]]

_SEVERITIES = ("error", "warning", "note")
_MEND = "`imatrix check --fix` mends it"
# Their encoders take the importances' square roots, and abort on the NaN.
_ROOTING = {"IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"}


@dataclass(frozen=True)
class Verdict:
    """What `check` found."""

    problems: list[Problem]
    """Errors first."""
    types: tuple[str, ...]
    """The file types judged for."""

    @property
    def ok(self) -> bool:
        """Whether llama-quantize will succeed with each of the types."""
        return all(problem.severity != "error" for problem in self.problems)


@documented("check")
def check(
    imatrix: ImatrixSource,
    model: FilePath,
    type: str | None = None,
    **options: Unpack[CheckKeywords],
) -> Verdict:
    """Judges an imatrix for quantizing `model` to `type`, or to the most demanding types.

    Requantizing is taken to be allowed.
    """
    keywords = accepted(options, "check")
    first = Recipe.of(keywords, type=DEMANDING[0] if type is None else type)
    recipes = [replace(first, type=t) for t in DEMANDING] if type is None else [first]
    run = CommonOptions.of(keywords)
    require_types(recipes[0], run.launch)
    types = tuple(recipe.type for recipe in recipes)
    matrix, _ = given(imatrix)
    header = read_model(model, run.progress)
    try:
        choices = choose_types(header, recipes, with_imatrix=True, launch=run.launch)
    except ModelError as error:
        return Verdict([Problem(None, "model", "error", str(error))], types)
    return Verdict(judge(matrix, header, list(zip(recipes, choices, strict=True))), types)


def judge(matrix: Imatrix | None, model: ModelHeader, plans: Sequence[Plan]) -> list[Problem]:
    """The problems under any of the plans, each once and at its worst."""
    found = [
        problem
        for recipe, choices in plans
        for choice in choices
        if choice.converted
        for problem in _converting(matrix, model, recipe, choice)
    ]
    if matrix is not None:
        fatal = any(problem.kind == "size" for problem in found)
        found = [*_identity(matrix, model, fatal), *found, *_entries(matrix, model, plans)]
    worst: dict[object, Problem] = {}
    for problem in sorted(found, key=lambda problem: _SEVERITIES.index(problem.severity)):
        worst.setdefault((problem.tensor or problem.message, problem.kind), problem)
    return list(worst.values())


def _converting(
    matrix: Imatrix | None, model: ModelHeader, recipe: Recipe, choice: Choice
) -> Iterator[Problem]:
    """What llama.cpp will make of one tensor whose type changes."""
    name = choice.name
    tensor = model.tensors[choice.name]
    if choice.source in UNCONVERTIBLE:
        yield Problem(name, "type", "error", f"llama.cpp cannot convert from {choice.source}")
    if tensor.shape[0] % choice.block_size:
        message = (
            f"its rows of {tensor.shape[0]} do not divide into {choice.type}'s blocks of "
            f"{choice.block_size}; give it another type"
        )
        yield Problem(name, "type", "error", message)

    entry = None if matrix is None else matrix.get(name)
    if entry is not None and entry_shapes.fits(entry, tensor):
        return
    if entry is not None and name not in EMBEDDINGS:  # There, such an entry is ignored.
        assert matrix is not None
        yield _misfit(matrix, model, name, "error")
    elif requires_entry(choice, recipe):
        remedy = "give an imatrix with --imatrix" if matrix is None else _MEND
        if matrix is not None and not recipe.takes_entry(name):
            remedy = "let --include-weights or --exclude-weights keep its entry"
        if at_the_ends(name):
            option = "token-embedding" if name in EMBEDDINGS else "output-tensor"
            remedy = f"give it another type with --{option}-type"
        message = f"no entry, and {recipe.type} makes it {choice.type}, which needs one; {remedy}"
        yield Problem(name, "missing", "error", message)
    elif matrix is not None and recipe.takes_entry(name) and not at_the_ends(name):
        message = f"no entry, so it is quantized without importances; {_MEND}"
        yield Problem(name, "missing", "warning", message)


def _identity(matrix: Imatrix, model: ModelHeader, fatal: bool) -> Iterator[Problem]:
    if not matrix:
        yield Problem(None, "empty", "error", "the imatrix has no entries; collect again")
    elif why := entry_shapes.foreign_by_shapes(matrix, model) or model_difference(
        matrix.metadata.get("model", {}), model.identity()
    ):
        message = f"this looks like another model's imatrix: {why}; collect one from this model"
        yield Problem(None, "other-model", "error" if fatal else "warning", message)


def _entries(matrix: Imatrix, model: ModelHeader, plans: Sequence[Plan]) -> Iterator[Problem]:
    """What is wrong with the entries, used or not."""
    divided = Imatrix(matrix.entries, metadata=matrix.metadata)
    divided.flaws = matrix.flaws
    for name, entry in matrix.items():
        if name not in model.tensors:
            message = "the model has no tensor of this name, so the entry is ignored"
            yield Problem(name, "unused", "warning", message)
            continue
        tensor = model.tensors[name]
        entry = divided.entries[name] = entry_shapes.shaped(entry, tensor)
        if entry.squares.shape != entry_shapes.wanted_shape(tensor):
            yield _misfit(matrix, model, name, "warning")

    rooted = {
        choice.name
        for _, choices in plans
        for choice in choices
        if choice.converted and choice.type in _ROOTING
    }
    for problem in suspects.find(divided):
        aborts = problem.kind == "negative" and problem.tensor in rooted
        yield replace(problem, severity="error") if aborts else problem


def _misfit(matrix: Imatrix, model: ModelHeader, name: str, severity: str) -> Problem:
    matrices, columns = entry_shapes.wanted_shape(model.tensors[name])
    wanted = f"{matrices} × {columns}" if matrices > 1 else columns
    message = (
        f"the entry has {matrix[name].describe_shape()} and the tensor {wanted}; "
        f"if the imatrix is this model's, {_MEND}"
    )
    return Problem(name, "size", severity, message)

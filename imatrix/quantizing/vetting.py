"""What quantizing refuses or warns of, before it writes anything."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from imatrix.analysis.suspects import Problem
from imatrix.checking import fitting
from imatrix.checking.choosing import at_the_ends
from imatrix.checking.verdict import judge
from imatrix.engine.choice import Choice
from imatrix.errors import MismatchError, OptionError
from imatrix.formats.model import EMBEDDINGS, OUTPUT, ModelHeader
from imatrix.matrix import Imatrix
from imatrix.options.declaring import flag
from imatrix.options.recipe import Recipe

log = logging.getLogger(__name__)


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
    for warning in _without_effect(recipe, choices, matrix is not None):
        log.warning("%s.", warning)
    return problems


def _summed(problems: Sequence[Problem]) -> str:
    first = problems[0]
    others = len({problem.tensor for problem in problems if problem.kind == first.kind}) - 1
    more = f" (and {others} more like it)" if others else ""
    return ": ".join(filter(None, (first.tensor, first.message))) + f"{more}."


def _without_effect(recipe: Recipe, choices: Sequence[Choice], imatrix: bool) -> Iterator[str]:
    def is_granted(kind: str, to: Sequence[Choice]) -> bool:
        return any(kind in (choice.type, choice.fallback_from) for choice in to)

    why = f"llama.cpp gives none of its tensors that type under --type {recipe.type}"
    for pattern, kind in recipe.tensor_type:
        try:
            matching = [choice for choice in choices if re.search(pattern, choice.name)]
        except re.error:
            continue  # C++ knows a few forms that Python does not.
        if not matching:
            yield f"--tensor-type {pattern} matches no tensor's name"
        elif not is_granted(kind, matching):
            yield f"--tensor-type {pattern}={kind} has no effect: {why}"
    head = [choice for choice in choices if choice.name == OUTPUT]
    tied = "the model has no output head of its own; see --token-embedding-type"
    ends = {
        "output_tensor_type": head,
        "token_embedding_type": [choice for choice in choices if choice.name in EMBEDDINGS],
    }
    for name, tensors in ends.items():
        if (kind := getattr(recipe, name)) and not is_granted(kind, tensors):
            yield f"{flag(name)} has no effect: {tied if tensors is head and not head else why}"
    if recipe.leave_output_tensor and not head:
        yield f"--leave-output-tensor has no effect: {tied}"
    if imatrix and not any(choice.converted and choice.block_size > 1 for choice in choices):
        yield f"--imatrix has no effect: {recipe.type} quantizes no tensor"

"""What quantizing refuses or warns of, before it writes anything."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from imatrix.analysis import entry_shapes
from imatrix.analysis.suspects import Problem
from imatrix.encode.pruned_layers import layers_of, prune
from imatrix.encode.tensor_types import at_the_ends
from imatrix.encode.verdict import judge
from imatrix.engine.choice import Choice
from imatrix.errors import MismatchError, OptionError
from imatrix.formats.model import EMBEDDINGS, OUTPUT, ModelHeader
from imatrix.matrix import Imatrix
from imatrix.options.declaring import flag
from imatrix.options.recipe import Recipe

_RULES_NAMED = 5  # A file may hold thousands.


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
    """Refuses what would stop the quantizer, and returns the rest. A dry run refuses nothing."""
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
        if matrix is not None and (why := entry_shapes.foreign_by_shapes(matrix, model)):
            raise MismatchError(
                f"{label} is not for {model.paths[0]}: {why}; collect an imatrix from this model."
            )
        if errors and matrix is not None and errors[0].kind not in ("requantize", "type"):
            raise MismatchError(f"{label} cannot quantize {model.paths[0]}: {_summed(errors)}")
        if errors:
            raise OptionError(f"{model.paths[0]} cannot be quantized: {_summed(errors)}")
    return problems


def warnings(
    model: ModelHeader,
    recipe: Recipe,
    choices: Sequence[Choice],
    problems: Sequence[Problem],
    has_imatrix: bool,
) -> Iterator[str]:
    """A sentence for each kind of problem, and for the options that do not do what they say."""
    kinds = defaultdict(list)
    for problem in problems:
        if problem.severity != "note":
            kinds[problem.severity, problem.kind].append(problem)
    for (severity, _), alike in kinds.items():
        yield f"a real run would fail: {_summed(alike)}" if severity == "error" else _summed(alike)
    names = prune(model, recipe.prune_layers).names  # Rules see the output's names.
    renamed = [replace(choice, name=names[choice.name]) for choice in choices]
    idle = list(_idle_rules(recipe, renamed))
    if len(idle) > _RULES_NAMED:
        idle[_RULES_NAMED:] = [f"{len(idle) - _RULES_NAMED} more of the rules have no effect"]
    others = _without_effect(recipe, choices, has_imatrix), _of_the_file(model, recipe, choices)
    yield from (f"{warning}." for warning in itertools.chain(idle, *others))


def _summed(problems: Sequence[Problem]) -> str:
    first = problems[0]
    others = len({problem.tensor for problem in problems if problem.kind == first.kind}) - 1
    more = f" (and {others} more like it)" if others else ""
    return ": ".join(filter(None, (first.tensor, first.message))) + f"{more}."


def _is_granted(kind: str, to: Sequence[Choice]) -> bool:
    return any(kind in (choice.type, choice.fallback_from) for choice in to)


def _not_granted(recipe: Recipe) -> str:
    return f"llama.cpp gives none of its tensors that type under --type {recipe.type}"


def _idle_rules(recipe: Recipe, choices: Sequence[Choice]) -> Iterator[str]:
    for pattern, kind in recipe.tensor_type:
        try:
            matching = [choice for choice in choices if re.search(pattern, choice.name)]
        except re.error:
            continue  # C++ knows a few forms that Python does not.
        if not matching:
            yield f"--tensor-type {pattern} matches no tensor's name"
        elif not _is_granted(kind, matching):
            yield f"--tensor-type {pattern}={kind} has no effect: {_not_granted(recipe)}"


def _without_effect(recipe: Recipe, choices: Sequence[Choice], imatrix: bool) -> Iterator[str]:
    why = _not_granted(recipe)
    head = [choice for choice in choices if choice.name == OUTPUT]
    tied = "the model has no output head of its own; see --token-embedding-type"
    ends = {
        "output_tensor_type": head,
        "token_embedding_type": [choice for choice in choices if choice.name in EMBEDDINGS],
    }
    for name, tensors in ends.items():
        kind = getattr(recipe, name)
        if kind and not _is_granted(kind, tensors):
            yield f"{flag(name)} has no effect: {tied if tensors is head and not head else why}"
    if recipe.leave_output_tensor and not head:
        yield f"--leave-output-tensor has no effect: {tied}"
    if imatrix and not any(choice.converted and choice.block_size > 1 for choice in choices):
        yield f"--imatrix has no effect: {recipe.type} quantizes no tensor"
    for name in ("include_weights", "exclude_weights"):
        for text in getattr(recipe, name):
            if not imatrix:
                yield f"{flag(name)} has no effect: it chooses among the entries of an --imatrix"
            elif not any(text in choice.name for choice in choices):
                yield f"{flag(name)} {text} is in no tensor's name"


def _of_the_file(model: ModelHeader, recipe: Recipe, choices: Sequence[Choice]) -> Iterator[str]:
    largest = max(choices, key=lambda choice: choice.nbytes)
    if recipe.split_max_size and largest.nbytes > recipe.split_max_size:
        yield f"{largest.name} is larger than --split-max-size, and so is the part that holds it"
    for layer in sorted(set(recipe.prune_layers) - layers_of(model)):
        yield f"--prune-layers {layer} has no effect: the model has no such layer"

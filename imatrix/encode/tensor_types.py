"""Which type each tensor gets, and which of them cannot do without an imatrix entry."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from imatrix.encode.pruned_layers import prune
from imatrix.engine.choice import Choice
from imatrix.errors import CrashError, ModelError
from imatrix.formats.model import EMBEDDINGS, OUTPUT, ModelHeader
from imatrix.options.recipe import Recipe
from imatrix.options.run import Launch
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.engine.abi.quantizer import Quantizer

# Whatever tensor needs an entry under some file type needs it under one of these.
DEMANDING = ("IQ1_S", "IQ3_XXS", "Q2_K_S")

_QUANTIZER = "imatrix.engine.abi.quantizer:Quantizer"
_ASSERTED_BY_GGML = {"IQ1_S", "IQ2_XXS", "IQ2_XS"}
_REQUIRED_BY_LLAMA = {*_ASSERTED_BY_GGML, "IQ1_M", "IQ2_S", "IQ3_XXS"}


def require_types(recipe: Recipe, launch: Launch) -> None:
    """Refuses a misspelt type without a model, and so before anything is fetched or written."""
    if recipe.has_new_types():
        quantizer: Remote[Quantizer] = Remote(_QUANTIZER, launch)
        with quantizer:
            quantizer.call(lambda it: it.require_types(recipe.for_engine()))


def choose_types(
    model: ModelHeader, recipes: Sequence[Recipe], *, with_imatrix: bool, launch: Launch
) -> list[list[Choice]]:
    """For each recipe, every tensor's type in the order of writing. No weight is read.

    Tensors go by their names in `model`, even where pruning gives them others.
    """
    path = model.paths[0]
    quantizer: Remote[Quantizer] = Remote(_QUANTIZER, launch)

    def choose(recipe: Recipe) -> list[Choice]:
        former = {new: old for old, new in prune(model, recipe.prune_layers).names.items()}
        pruned = len(model.tensors) - len(former)
        plain = recipe.for_engine()
        try:
            choices = quantizer.call(lambda it: it.choose(path, plain, with_imatrix, pruned))
        except CrashError as crash:  # Some mixtures abort on a model without layers: a projector.
            remedy = "" if recipe.pure else " Add --pure, which needs none of its mixtures."
            raise ModelError(
                f"While choosing the {recipe.type} types of {path}, {crash}.{remedy}"
            ) from None
        return [replace(choice, name=former[choice.name]) for choice in choices]

    with quantizer:
        return list(map(choose, recipes))


def at_the_ends(name: str) -> bool:
    """The embeddings and the output head, which normally go without an entry."""
    return name in (*EMBEDDINGS, OUTPUT)


def requires_entry(choice: Choice, recipe: Recipe) -> bool:
    if not choice.converted:
        return False
    if at_the_ends(choice.name):
        return choice.type in _ASSERTED_BY_GGML
    return choice.type in _REQUIRED_BY_LLAMA or (choice.type, recipe.type) == ("Q2_K", "Q2_K_S")

"""Which type each tensor gets, and which of them cannot do without an imatrix entry."""

from collections.abc import Sequence

from imatrix.engine.process import Remote
from imatrix.engine.recipe import Choice, Recipe
from imatrix.formats.model import EMBEDDINGS, OUTPUT, ModelHeader

QUANTIZER = "imatrix.engine.abi.quantizer:Quantizer"

# Whatever tensor needs an entry under some file type needs it under one of these.
DEMANDING = ("IQ1_S", "IQ3_XXS", "Q2_K_S")

_ASSERTED_BY_GGML = {"IQ1_S", "IQ2_XXS", "IQ2_XS"}
_REQUIRED_BY_LLAMA = {*_ASSERTED_BY_GGML, "IQ1_M", "IQ2_S", "IQ3_XXS"}


def choose_types(
    model: ModelHeader, recipes: Sequence[Recipe], *, with_imatrix: bool, verbose: bool = False
) -> list[list[Choice]]:
    """For each recipe, every tensor's type in the order of writing. No weight is read."""
    with Remote(QUANTIZER, verbose=verbose) as quantizer:
        return [quantizer.call("choose", model.paths[0], each, with_imatrix) for each in recipes]


def at_the_ends(name: str) -> bool:
    """The embeddings and the output head, which normally go without an entry."""
    return name in (*EMBEDDINGS, OUTPUT)


def requires_entry(choice: Choice, recipe: Recipe) -> bool:
    if not choice.converted:
        return False
    if at_the_ends(choice.name):
        return choice.type in _ASSERTED_BY_GGML
    return choice.type in _REQUIRED_BY_LLAMA or (choice.type, recipe.type) == ("Q2_K", "Q2_K_S")

"""Tensors that a model is published with in four bits, and that a release leaves as they are."""

import collections
import re
from dataclasses import replace

from imatrix.formats.model import OUTPUT, ModelHeader
from imatrix.ggml_types import TENSOR_TYPES
from imatrix.options.recipe import Recipe
from imatrix.workflows.release.order import Order

_KEPT = {TENSOR_TYPES[name]: name for name in ("MXFP4", "NVFP4")}


def keep_tensors(order: Order, header: ModelHeader) -> Order:
    """Pins them in every file that may not requantize. The user's own pins come first.

    A wider type would hold nothing more, and a narrower one would round them a second time.
    """
    kept = {name: _KEPT[each.type] for name, each in header.tensors.items() if each.type in _KEPT}

    def pinned(recipe: Recipe) -> Recipe:
        if recipe.allow_requantize or not kept:
            return recipe
        return replace(
            recipe,
            tensor_type=(*recipe.tensor_type, *_rules(kept)),
            # The head of a type such as Q4_K_L heeds no rule.
            output_tensor_type=recipe.output_tensor_type or kept.get(OUTPUT),
        )

    wanted = [each._replace(recipe=pinned(each.recipe)) for each in order.wanted]
    return replace(order, wanted=wanted)


def kept_types(order: Order, header: ModelHeader) -> list[str]:
    """Those that at least one file has from the source."""
    if all(each.recipe.allow_requantize for each in order.wanted):
        return []
    return sorted({_KEPT[each.type] for each in header.tensors.values() if each.type in _KEPT})


def _rules(types: dict[str, str]) -> list[tuple[str, str]]:
    """One for a weight in all its layers, since llama.cpp tries each rule on each tensor."""
    rules = []
    layers = collections.defaultdict(list)
    for name, kind in types.items():
        if found := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            layers[found[2], kind].append(found[1])
        else:
            rules.append((f"^{re.escape(name)}$", kind))
    for (weight, kind), numbers in layers.items():
        rules.append((rf"^blk\.({'|'.join(numbers)})\.{re.escape(weight)}$", kind))
    return rules

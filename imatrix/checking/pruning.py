"""What --prune-layers makes of a model's names, as in llama-quantize."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from imatrix.errors import OptionError
from imatrix.formats.model import ModelHeader

_LAYER = re.compile(r"(?<=blk\.)[0-9]+(?=\.)")


class Pruning(NamedTuple):
    names: dict[str, str]  # The new name of each tensor that stays.
    keys: dict[str, int]  # What changes in the header.


def layers_of(model: ModelHeader) -> set[int]:
    return {int(found[0]) for found in map(_LAYER.search, model.tensors) if found}


def prune(model: ModelHeader, pruned: Sequence[int]) -> Pruning:
    """The layers after one that is left out move up."""
    if not pruned:
        return Pruning({name: name for name in model.tensors}, {})
    numbers, following = {}, 0
    for layer in sorted(layers_of(model) - set(pruned)):
        numbers[layer] = layer if layer < min(pruned) else following
        following = numbers[layer] + 1
    if not numbers:
        raise OptionError(f"--prune-layers leaves no layer of {model.paths[0]}; name fewer.")
    names = {}
    for name in model.tensors:
        if not (found := _LAYER.search(name)):
            names[name] = name
        elif int(found[0]) in numbers:
            names[name] = _LAYER.sub(str(numbers[int(found[0])]), name, count=1)
    return Pruning(names, {f"{model.architecture}.block_count": following})

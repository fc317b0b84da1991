"""Into how many attention heads the inputs of a model's weights divide, by its header."""

from imatrix.errors import ModelError
from imatrix.formats.binary import opened
from imatrix.formats.model import ModelHeader
from imatrix.matrix import AFTER_HEADS, PER_HEAD, Place

_MOST_LAYERS = 1 << 16


def head_counts(*models: ModelHeader) -> dict[str, int]:
    """What an imatrix records for `by_head`. 0 is for a layer that has no attention."""
    counts = {}
    for model in models:
        places = {name: Place.of(name) for name in model.tensors if name.endswith(".weight")}
        # A pruned model may keep the output weight alone, as a linear stand-in for attention.
        attending = {(p.stack, p.layer) for p in places.values() if "attn_q" in p.kind}
        by_layer = _by_layer(model)
        for name, place in places.items():
            if place.kind in PER_HEAD:
                counts[name] = model.tensors[name].matrices
            elif place.kind in AFTER_HEADS and (place.stack, place.layer) not in attending:
                counts[name] = 0
            elif place.kind in AFTER_HEADS and place.layer in by_layer:
                counts[name] = by_layer[place.layer]
    return counts


def _by_layer(model: ModelHeader) -> dict[int | None, int]:
    """The header has one number for all layers, or an array with one for each."""
    key = f"{model.architecture}.attention.head_count"
    found: dict[int | None, int] = {}
    if type(count := model.metadata.get(key)) is int:
        found = {Place.of(name).layer: count for name in model.tensors}
    elif 0 < (layers := model.array_lengths.get(key, 0)) <= _MOST_LAYERS:
        start, nbytes = model.array_spans[key]
        size = nbytes // layers
        with opened(model.paths[0], ModelError) as reader:
            for layer in range(layers):
                first = start + layer * size
                found[layer] = int.from_bytes(reader.data[first : first + size], "little")
    return {layer: count for layer, count in found.items() if 0 <= count < 1 << 32}

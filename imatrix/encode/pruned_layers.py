"""What --prune-layers makes of a model's names and keys.

Every layer that stays must compute what it did before. Where no header can say so, it refuses.
"""

import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from imatrix.encode import rotation
from imatrix.errors import ModelError, OptionError
from imatrix.formats.binary import opened
from imatrix.formats.header import read_keys
from imatrix.formats.model import ModelHeader
from imatrix.matrix import Place

_LAYER = re.compile(r"(?<=blk\.)[0-9]+(?=\.)")

# Keys go by their names after the architecture's, which a few of them lack.
_UNPREFIXED = ("xielu.", "prism.", "general.tensor_extra.")
_NEXTN = "nextn_predict_layers"
_WINDOWS = "attention.sliding_window_pattern"
_HEADS = "attention.head_count"
_LEADING = ("leading_dense_block_count", "hash_layer_count")  # Counts of the first layers.
_PERIODS = (_WINDOWS, "full_attention_interval", "interleave_moe_layer_step", "moe_every_n_layers")
# Arrays that give each layer's kind.
_KINDS = (_WINDOWS, "attention.recurrent_layers", "attention.compress_ratios")
_FOR_EACH_LAYER = re.compile(
    r"attention\.(head_count(_kv)?|sliding_window_pattern|rope_pattern|recurrent_layers"
    r"|compress_ratios)|(expert_)?feed_forward_length|expert_used_count|swiglu_clamp.*|xielu\..*"
)
# They tie a layer to its place or to earlier layers, so only the last layers can go.
_BY_PLACE = (
    "attention.indexer.types", "attention.kv_source_map", "deepstack_mapping",
    "attn_res.block_size", "rescale_every_n_layers",
)  # fmt: skip
# Any other array may be about layers, and so may a number with such a name.
_SUSPECT = re.compile(r"layer(?!_norm)|block_count|interval|pattern|loop|pass_count")
_UNRELATED = ("rope.dimension_sections", "classifier.output_labels", "final_logit_sigmoid_capping")

# What llama.cpp's src/models/ assumes of an architecture, and no key says.
_WINDOW_PERIODS = {
    "afmoe": 4, "cohere2": 4, "cohere2moe": 4, "exaone-moe": 4, "exaone4": 4, "gemma-embedding": 6,
    "gemma2": 2, "gemma3": 6, "gpt-oss": 2, "laguna": 4, "limite": 4, "mellum": 4,
    "modern-bert": 3, "muse-glimmer": 4, "olmo2": 4, "plamo3": 8, "ricursive": 5,
}  # fmt: skip
_FIXED_PERIODS = {"afmoe": 4, "llama4": 4, "smallthinker": 4, "smollm3": 4}
_SPECIAL_FIRST_LAYER = ("arwkv7", "inkling2", "modern-bert", "rwkv7", "t5", "t5encoder", "zaya1")
_ANY = range(1 << 32)
_TELLING_COUNTS: dict[str, Container[int]] = {
    "baichuan": _ANY, "command-r": _ANY[64:], "deepseek2": (26, 27, 47, 48), "exaone4": (64,),
    "gemma2": (46,), "gemma3": (62,), "glm-dsa": _ANY, "minicpm": _ANY, "minicpm3": _ANY,
    "minimax-01": _ANY,
}  # fmt: skip


class Pruning(NamedTuple):
    names: dict[str, str]  # The new name of each tensor that stays.
    keys: dict[str, int | list[int]]  # What changes in the header. For an array, the items to keep.


def layers_of(model: ModelHeader) -> set[int]:
    return {int(found[0]) for found in map(_LAYER.search, model.tensors) if found}


def prune(model: ModelHeader, pruned: Sequence[int]) -> Pruning:
    """The layers after one that is left out move up."""
    if not pruned:
        return Pruning({name: name for name in model.tensors}, {})
    if rotation.VERSION in model.metadata:
        raise _refusal(model, "it is rotated, and its header lists each layer's weights")
    layers = layers_of(model)
    kept = sorted(layers - set(pruned))
    numbers, arrays = _own_keys(model)
    trunk = len(layers) - numbers.get(_NEXTN, 0)
    if numbers.get("block_count") != len(layers) or layers != set(range(len(layers))):
        raise _refusal(model, "its layers are not those that its block_count counts")
    kept_trunk = [layer for layer in kept if layer < trunk]
    if not kept_trunk:
        raise OptionError(f"--prune-layers leaves no layer of {model.paths[0]}; name fewer.")
    if len(kept_trunk) < trunk:  # Nothing depends on a NextN layer.
        _check(model, numbers, arrays, trunk, kept_trunk)

    counts = {key: sum(layer < numbers.get(key, 0) for layer in kept) for key in _LEADING}
    counts[_NEXTN] = len(kept) - len(kept_trunk)
    keys: dict[str, int | list[int]] = {
        key: count for key, count in counts.items() if count != numbers.get(key, 0)
    }
    for key, items in arrays.items():
        if _FOR_EACH_LAYER.fullmatch(key) or key in _BY_PLACE:
            keys[key] = [n for n in range(len(items)) if n in kept or n not in layers]
    keys["block_count"] = len(kept)

    names = {}
    for name in model.tensors:
        if not (found := _LAYER.search(name)):
            names[name] = name
        elif int(found[0]) in kept:
            names[name] = _LAYER.sub(str(kept.index(int(found[0]))), name, count=1)
    return Pruning(names, {_full_name(model, key): value for key, value in keys.items()})


def _full_name(model: ModelHeader, key: str) -> str:
    return key if key.startswith(_UNPREFIXED) else f"{model.architecture}.{key}"


def _own_keys(model: ModelHeader) -> tuple[dict[str, int], dict[str, Sequence[Any]]]:
    """The architecture's whole numbers, and its arrays."""
    prefix = f"{model.architecture}."
    prefixes = (prefix, *_UNPREFIXED)
    lengths = {key: n for key, n in model.array_lengths.items() if key.startswith(prefixes)}
    with opened(model.paths[0], ModelError) as reader:
        values = read_keys(reader, kept_arrays=lengths).values
    numbers = {
        key.removeprefix(prefix): value
        for key, value in values.items()
        if key.startswith(prefixes) and type(value) is int
    }
    # One that is too long to keep cannot be about layers, so only its length counts.
    arrays = {key.removeprefix(prefix): values.get(key, range(n)) for key, n in lengths.items()}
    return numbers, arrays


def _check(
    model: ModelHeader,
    numbers: dict[str, int],
    arrays: dict[str, Sequence[Any]],
    count: int,
    kept: Sequence[int],
) -> None:
    """Refuses if the header cannot be made true of the `kept` among `count` layers."""
    architecture = model.architecture
    moves = [old - new for new, old in enumerate(kept)]
    telling = _TELLING_COUNTS.get(architecture, ())
    if count in telling or len(kept) in telling:
        cause = f"llama.cpp takes settings of {architecture} from its count of layers"
        raise _refusal(model, cause)
    # The width of every head follows from the first layer's number of heads.
    heads = arrays.get(_HEADS, [])
    other_heads = bool(heads) and (kept[0] >= len(heads) or heads[0] != heads[kept[0]])
    if kept[0] != 0 and (architecture in _SPECIAL_FIRST_LAYER or other_heads):
        raise _refusal(model, "its first layer is unlike the others", "keep layer 0")

    for key, value in (numbers | arrays).items():
        if not value or key in ("block_count", _NEXTN, *_LEADING, *_PERIODS, *_UNRELATED):
            continue
        if key in _BY_PLACE:
            if any(moves) and (key in numbers or len(set(arrays[key])) > 1):
                cause = f"its {key} ties layers to their places"
                raise _refusal(model, cause, "prune the last ones")
        elif key == "n_deepstack_layers" and key in numbers:
            if list(kept[: numbers[key]]) != list(range(numbers[key])):
                raise _refusal(model, f"its first {value} layers take in images", "keep those")
        elif not _FOR_EACH_LAYER.fullmatch(key) and (key in arrays or _SUSPECT.search(key)):
            raise _refusal(model, f"its {key} would no longer be true")

    periods = [numbers.get(key) for key in _PERIODS] + [_FIXED_PERIODS.get(architecture)]
    if numbers.get("attention.sliding_window") and _WINDOWS not in numbers | arrays:
        periods.append(_WINDOW_PERIODS.get(architecture))
    for period in filter(None, periods):
        if any(move % period for move in moves):
            cause = f"its kinds of layer repeat every {period} layers"
            raise _refusal(model, cause, f"prune {period} in a row, or the last ones")

    # llama.cpp aborts on a hybrid that has no layer left for one of its caches.
    kinds = [arrays[key] for key in _KINDS if key in arrays] + [_mixers(model, count)]
    is_lost = any(set(each[:count]) != {each[n] for n in kept if n < len(each)} for each in kinds)
    if is_lost or any(len(kept) < period <= count for period in filter(None, periods)):
        raise _refusal(model, "no layer of one of its kinds would be left", "name fewer")


def _mixers(model: ModelHeader, count: int) -> list[frozenset[str]]:
    """For each layer, the weights that tell attention from a recurrence or a convolution."""
    places = [Place.of(name) for name in model.tensors]
    mixing = [place for place in places if not place.kind.startswith(("ffn_", "exp_probs"))]
    return [frozenset(p.kind for p in mixing if p.layer == layer) for layer in range(count)]


def _refusal(model: ModelHeader, cause: str, remedy: str = "leave the option out") -> OptionError:
    return OptionError(f"--prune-layers would break {model.paths[0]}: {cause}; {remedy}.")

"""What a quantized model's files hold beside their tensors."""

import math

from imatrix.encode.rotation import Rotation
from imatrix.formats.header import ALIGNMENT
from imatrix.formats.model import ModelHeader
from imatrix.options.recipe import Recipe

_LENGTHS = 20  # A key's type, and the lengths of its name and of its text.
_KEY = _LENGTHS + 32 + 127  # One of ours. Names are cut to 127 bytes, and other texts are shorter.
# The file's type and version, the imatrix's file, entries and chunks, two keys of refining, and the
# size that was planned for.
NEW_KEYS = 8 * _KEY + ALIGNMENT
_SOURCE = _KEY + _LENGTHS + 32 + 8 * 19  # Its name, and a digest of each of its first files.
_PART = 24 + 82 + ALIGNMENT  # The start of a header, and the three keys that number the parts.


def weights(model: ModelHeader) -> int:
    return sum(math.prod(tensor.shape) for tensor in model.tensors.values())


def header_bytes(model: ModelHeader) -> int:
    """All that its files hold before their tensors."""
    tensors = model.tensors.values()
    starts = (min((t.offset for t in tensors if t.path == p), default=None) for p in model.paths)
    sizes = (start or path.stat().st_size for start, path in zip(starts, model.paths, strict=True))
    return sum(sizes)


def overhead(model: ModelHeader) -> int:
    """About what a quantized model's files hold beside their tensors."""
    return header_bytes(model) + NEW_KEYS


def added_bytes(model: ModelHeader, recipe: Recipe, sources: int, tensor_bytes: int) -> int:
    """The most that quantizing adds to the headers, whatever the files and the texts are called."""
    overrides = sum(
        _LENGTHS + len(f"{key}{value}".encode(errors="replace"))
        for key, value in recipe.keys(model.metadata)
    )
    if recipe.rotate:
        overrides += Rotation.of(model).added_bytes
    parts = len(model.paths) if recipe.keep_split else 1
    if recipe.split_max_size:
        # Two parts in a row hold more than the limit, or they would be one.
        parts = min(2 * math.ceil(tensor_bytes / recipe.split_max_size) - 1, len(model.tensors))
    return NEW_KEYS + sources * _SOURCE + overrides + (parts * _PART if parts > 1 else 0)

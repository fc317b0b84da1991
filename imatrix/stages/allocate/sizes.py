"""The sizes that a user may ask for, and what a file holds beside its tensors."""

import math
import re
from typing import NamedTuple

from imatrix.errors import OptionError
from imatrix.formats.header import ALIGNMENT
from imatrix.formats.model import ModelHeader
from imatrix.ggml_types import FILE_TYPES
from imatrix.options.recipe import Recipe
from imatrix.units import parse_size

_LENGTHS = 20  # A key's type, and the lengths of its name and of its text.
_KEY = _LENGTHS + 32 + 127  # One of ours. Names are cut to 127 bytes, and other texts are shorter.
# The file's type and version, the imatrix's file, entries and chunks, two keys of refining, and the
# size that was planned for.
NEW_KEYS = 8 * _KEY + ALIGNMENT
_SOURCE = _KEY + _LENGTHS + 32 + 8 * 19  # Its name, and a digest of each of its first files.
_PART = 24 + 82 + ALIGNMENT  # The start of a header, and the three keys that number the parts.
_LONGEST = 40  # Of a size as it is written, which the header records.


class Size(NamedTuple):
    """Exactly one of the three is set."""

    label: str
    file_bytes: int | None = None
    bits: float | None = None
    mixture: str | None = None

    @classmethod
    def of(cls, given: str | int) -> "Size":
        text = str(given).strip()
        if len(text) > _LONGEST:
            raise OptionError(f"--size has over {_LONGEST} characters; give it with fewer digits.")
        if match := re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]+)?) ?bpw", text, re.IGNORECASE):
            return cls(f"{match[1]}bpw", bits=float(match[1]))
        if text.upper() in FILE_TYPES and text.upper() != "COPY":
            mixture = Recipe(text).type
            return cls(mixture, mixture=mixture)
        try:
            return cls(text.upper().replace(" ", ""), file_bytes=parse_size(text))
        except ValueError:
            raise OptionError(
                "--size takes bytes such as 22G, bits a weight such as 4.5bpw, or a mixture such "
                f"as Q4_K_M; not {given!r:.40}."
            ) from None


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
        for key, value in recipe.override_kv
    )
    parts = len(model.paths) if recipe.keep_split else 1
    if recipe.split_max_size:
        # Two parts in a row hold more than the limit, or they would be one.
        parts = min(2 * math.ceil(tensor_bytes / recipe.split_max_size) - 1, len(model.tensors))
    return NEW_KEYS + sources * _SOURCE + overrides + (parts * _PART if parts > 1 else 0)

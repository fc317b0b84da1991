"""The sizes that a user may ask for, and how many bytes of tensors each allows."""

import math
import re
from typing import NamedTuple

from imatrix.errors import OptionError
from imatrix.formats.model import ModelHeader
from imatrix.ggml_types import FILE_TYPES
from imatrix.options.recipe import Recipe
from imatrix.units import parse_size

# For what quantizing adds to the header, which is under half of this with any usual file names.
NEW_KEYS = 2048


class Size(NamedTuple):
    """Exactly one of the three is set."""

    label: str
    file_bytes: int | None = None
    bits: float | None = None
    mixture: str | None = None

    @classmethod
    def of(cls, given: str | int) -> "Size":
        text = str(given).strip()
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

    def budget(self, model: ModelHeader, mixture_bytes: int) -> tuple[int, int]:
        """The bytes that the tensors may take, and those of the size that are not theirs."""
        if self.bits is not None:
            return int(self.bits * weights(model) / 8), 0
        if self.file_bytes is not None:
            return self.file_bytes - overhead(model), overhead(model)
        return mixture_bytes - NEW_KEYS, overhead(model)


def weights(model: ModelHeader) -> int:
    return sum(math.prod(tensor.shape) for tensor in model.tensors.values())


def overhead(model: ModelHeader) -> int:
    """At least what a quantized model's files hold beside their tensors."""
    tensors = model.tensors.values()
    starts = (min((t.offset for t in tensors if t.path == p), default=None) for p in model.paths)
    sizes = (start or path.stat().st_size for start, path in zip(starts, model.paths, strict=True))
    return sum(sizes) + NEW_KEYS

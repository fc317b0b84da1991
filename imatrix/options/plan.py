"""What a plan can be asked: a size, and the types that it may use."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from imatrix import families
from imatrix.errors import OptionError
from imatrix.ggml_types import TYPE_NAMES
from imatrix.options.declaring import Group, Value, option
from imatrix.options.recipe import Recipe
from imatrix.options.values import PATH, FilePath, several
from imatrix.units import parse_size

#: The options of a recipe that a size cannot go with, and why.
NOT_WITH_A_SIZE = {
    "pure": "pin tensors with --tensor-type, or limit the types with --only-types",
    "prune_layers": "prune with --type COPY first, and plan for the result",
    "include_weights": "a plan counts on every entry of the imatrix",
    "exclude_weights": "a plan counts on every entry of the imatrix",
}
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
        if text.upper() in TYPE_NAMES and text.upper() != "COPY":
            mixture = Recipe(text).type
            return cls(mixture, mixture=mixture)
        try:
            return cls(text.upper().replace(" ", ""), file_bytes=parse_size(text))
        except ValueError:
            raise OptionError(
                "--size takes bytes such as 22G, bits a weight such as 4.5bpw, or a mixture such "
                f"as Q4_K_M; not {given!r:.40}."
            ) from None


def _types(value: Any) -> tuple[str, ...]:
    wanted: set[str] = set()
    by_name = {name.upper(): kinds for name, kinds in families.BY_NAME.items()}
    for name in several(str, lambda text: text.upper().replace(",", " ").split())(value):
        if name not in families.ALL and name not in by_name:
            raise ValueError(f"K-quants, I-quants, legacy, or any of {', '.join(families.ALL)}")
        wanted.update(by_name.get(name, [name]))
    return tuple(kind for kind in families.ALL if kind in wanted)


class PlanOptions(Group):
    # fmt: off
    sensitivities: FilePath | None = option(
        "--sensitivities FILE", PATH,
        "The measurements that serve every size: read if FILE exists, else written there.",
        panel="Planning")
    only_types: Sequence[str] = option(
        "--only-types TYPES", Value(_types, "str | Iterable[str]", list[str]),
        "Choose only among these, with commas: K-quants, I-quants, legacy, or types' names.",
        families.ALL, panel="Planning")
    # fmt: on

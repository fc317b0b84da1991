"""What a release's files are called, so that llama.cpp, the Hub and Ollama tell them apart.

llama.cpp lists a file by its tag, the last word of its name. For `-hf REPO:TAG` it takes the first
file that has the tag as any word. The Hub and Ollama go by the label: the last type in the name,
with one more word of letters. Where a tag is no label, a label is put before it.
"""

import itertools
import re
import string
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from imatrix.errors import OptionError
from imatrix.formats import names, splits
from imatrix.ggml_types import DERIVED_TYPES, FILE_TYPES, TYPE_NAMES
from imatrix.options.plan import Size
from imatrix.options.recipe import Recipe

#: Stands for a planned file's type until it has been planned.
UNPLANNED = "TYPE"

# The Hub takes the first that fits, so it reads Q2_K_S as Q2_K with the word S.
_HUB_TYPES = [
    "Q2_K",
    "Q6_K",
    *(name for name in FILE_TYPES if name not in ("Q3_K", "Q4_K", "Q5_K", "COPY")),
    *(f"Q{bits}_K_XL" for bits in (3, 4, 5, 8)),
    "MXFP4",
]
_LABEL = re.compile(rf"(?:UD-)?(?:{'|'.join(_HUB_TYPES)})(?:_[A-Z]+)?")
_OWN_NAME = re.compile(r"[A-Za-z0-9_]+(-[A-Za-z0-9_]+)*|[\w+-][\w.+-]*[-.][A-Za-z0-9_]+\.gguf")
_MOST_BYTES = 200


class Wanted(NamedTuple):
    """One model. For a `size`, the recipe's type does not count."""

    recipe: Recipe
    size: Size | None = None
    refined: bool = False
    only_types: Sequence[str] = ()
    custom: bool = False
    """Whether it has pins that the release's other files lack."""
    name: str | None = None
    """The user's own: the end of the file's name, or all of it."""

    @property
    def label(self) -> str:
        return self.size.label if self.size else self.recipe.type

    @property
    def qualities(self) -> list[str]:
        method = names.ROTATED if self.recipe.rotate else "refined"
        found = {"custom": self.custom, method: self.refined}
        return [word for word in found if found[word]]


def prefix(model: str) -> str:
    """The model's name, without a word that llama.cpp would take for a type or for a side file."""
    types = "|".join([*TYPE_NAMES, "MXFP4"])
    name = re.sub(rf"(?i)[-.]({types})(?=[-.]|$)", r"_\1", model)
    name = re.sub(rf"(?i)^({types})(?:[-.]|$)", r"\1_", name)
    for word in names.NO_MODELS:  # A draft's name begins with its word, and keeps that.
        name = name[0] + f"{name[1:]}-".replace(word, word.upper())[:-1]
    return name


def hub_label(name: str) -> str | None:
    found: list[str] = _LABEL.findall(name.upper())
    return found[-1] if found else None


def tag_of(file: str) -> str:
    return re.split(r"[-.]", splits.stem(file))[-1]


def ending(wanted: Wanted, model: str) -> str:
    """All that is known of a name before anything is made. It ends in the tag."""
    if wanted.name:
        return wanted.name.removesuffix(".gguf")
    if not wanted.size:
        return _joined(wanted.label, wanted.qualities)
    size = wanted.label.replace(".", "_")  # Or the tag 5bpw would find the file of 4.5bpw.
    if wanted.size.mixture:  # It has that type's size, and is not that type.
        size = "size" + size.replace("_", "").replace("F16", "Half").replace("F32", "Full")
    if names.of_type([f"{model}-"], [size]):  # As in SmolLM2-360M.
        size += "_planned"
    return "_".join([size, *wanted.qualities])


def needs_label(wanted: Wanted, model: str) -> bool:
    is_whole = wanted.name is not None and wanted.name.endswith(".gguf")
    return not is_whole and hub_label(ending(wanted, model)) is None


def candidates(wanted: Wanted, model: str, planned_type: str = UNPLANNED) -> Iterable[str]:
    """The file's name. If it needs a label, there are more, for when that label is taken."""
    end = ending(wanted, model)
    if not needs_label(wanted, model):
        whole = wanted.name if wanted.name and wanted.name.endswith(".gguf") else None
        return [whole or names.file_name(model, end)]
    kind = planned_type if wanted.size else wanted.label
    words = ["planned"] if wanted.size else []
    if wanted.name or not wanted.size:  # Else the tag says the rest.
        words += wanted.qualities
    if kind in DERIVED_TYPES and hub_label(kind) is None:
        words.insert(0, kind.rpartition("_")[2])
        kind = DERIVED_TYPES[kind]
    if kind != UNPLANNED and hub_label(kind) is None:  # The Hub has no label for this type.
        return [names.file_name(model, end)]
    letters = itertools.product(["", *string.ascii_uppercase], string.ascii_uppercase)
    endings = [[], *([first + last] for first, last in letters if first + last != "A")]
    return (names.file_name(model, f"{_joined(kind, words + more)}-{end}") for more in endings)


def first_free(candidates: Iterable[str], own: Collection[str], others: Collection[str]) -> str:
    """It keeps an `own` name from an earlier run, if none of the `others` has that label."""
    taken = set(map(hub_label, others)) - {None}
    everything = list(candidates)
    free = [name for name in everything if hub_label(name) not in taken] or everything
    stems = set(map(splits.stem, own))
    return next((name for name in free if splits.stem(name) in stems), free[0])


def foreseen(wanted: Sequence[Wanted], model: str) -> list[str]:
    """The names in a new folder, before anything is planned."""
    found: dict[int, str] = {}
    for index in sorted(range(len(wanted)), key=lambda index: needs_label(wanted[index], model)):
        found[index] = first_free(candidates(wanted[index], model), (), found.values())
    return [found[index] for index in range(len(wanted))]


def require_true(wanted: Wanted) -> None:
    """Of the user's own name."""
    if wanted.name is None:
        return
    if not _OWN_NAME.fullmatch(wanted.name) or len(wanted.name.encode()) > _MOST_BYTES:
        raise OptionError(
            f"The name {wanted.name!r:.60} would have no tag; use words of letters, digits and _ "
            "with - between them, or a whole name such as Model-small.gguf."
        )
    if not names.models_among([f"{wanted.name.removesuffix('.gguf')}.gguf"]):
        raise OptionError(f"llama.cpp would take {wanted.name} for no model; choose another name.")
    if wanted.recipe.rotate and names.ROTATED not in wanted.name.lower():
        raise OptionError(
            f"Only recent builds of llama.cpp will load {wanted.name}; put {names.ROTATED!r} in "
            "that name."
        )
    claimed = hub_label(wanted.name)
    is_that = claimed == wanted.label and not (wanted.size or wanted.custom)
    if claimed in TYPE_NAMES and not is_that and not claimed.endswith("_XL"):
        raise OptionError(
            f"The name {wanted.name} claims the type {claimed}, which this file is not; add a "
            f"word of your own, as in {claimed}_mine."
        )


def require_distinct(files: Sequence[str]) -> None:
    """Each must be the only one that answers to its tag, and to its label."""
    for file in files:
        label = hub_label(file)
        rivals = set(names.of_type(files, [tag_of(file)]))
        if label and f"-{UNPLANNED}_" not in file:
            rivals.update(names.of_type(files, [label]))
            rivals.update(f for f in files if hub_label(f) == label and f"-{UNPLANNED}_" not in f)
        if files.count(file) > 1 or rivals - {file}:
            raise OptionError(
                f"{file} and {min(rivals - {file}, default=file)} would answer to one tag; give "
                "one of them another `name` in a --config file."
            )


def imatrix_name(model: str, format: str = "gguf") -> str:
    """llama.cpp and the Hub would list any .gguf file as a model."""
    return f"{model}-imatrix.dat" if format == "dat" else f"{model}.imatrix"


def sensitivities_name(model: str) -> str:
    return f"{model}-sensitivities.json"


def recipe_name(model: str, wanted: Wanted) -> str:
    return f"{model}-{tag_of(ending(wanted, model))}.recipe.txt"


def _joined(kind: str, words: Sequence[str]) -> str:
    """As one label, if the Hub knows the type."""
    if not words:
        return kind
    capitals = [word[0].upper() + word[1:] for word in words]
    usual = f"{kind}_{words[0]}{''.join(capitals[1:])}"
    return usual if hub_label(usual) in (None, usual.upper()) else kind + "".join(capitals)

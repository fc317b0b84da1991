"""What a plan can be asked: a size or a memory, a speed, and the types that it may use."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from imatrix import families
from imatrix.errors import OptionError
from imatrix.ggml_types import TYPE_NAMES
from imatrix.options.declaring import Group, Value, option
from imatrix.options.recipe import Recipe
from imatrix.options.values import PATH, FilePath, integer, several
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
    """What one model must keep to. Exactly one of its bytes, bits, mixture and memory is set."""

    label: str
    file_bytes: int | None = None
    bits: float | None = None
    mixture: str | None = None
    memory: int | None = None
    context: int | None = None
    """For the memory. None stands for the usual one."""
    as_fast_as: str | None = None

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

    @classmethod
    def all_of(cls, sizes: Sequence[str | int], asked: "PlanOptions") -> list["Size"]:
        """One for each of these sizes, and for each memory."""
        found = list(map(cls.of, sizes))
        for memory in asked.fit_in:
            label = f"fit{memory}" + (f"_{asked.fit_context}" if asked.fit_context else "")
            found.append(cls(label, memory=parse_size(memory), context=asked.fit_context))
        return [size._replace(as_fast_as=asked.as_fast_as) for size in found]

    @classmethod
    def one_of(cls, size: str | int | None, asked: "PlanOptions") -> "Size":
        """For a single model. A speed alone asks for that mixture's size too."""
        if asked.fit_context and not asked.fit_in:
            raise OptionError("--fit-context is only for --fit-in; leave it out.")
        if size is None and not asked.fit_in:
            size = asked.as_fast_as
        found = cls.all_of([] if size is None else [size], asked)
        if len(found) != 1:
            raise OptionError("Give one --size or one --fit-in.")
        return found[0]

    @property
    def shown(self) -> str:
        """The size or the memory, as it was given."""
        return self.label.removeprefix("fit").partition("_")[0] if self.memory else self.label

    def keywords(self) -> dict[str, Any]:
        """Those that ask for it."""
        found = {"fit_in" if self.memory else "size": self.shown, "fit_context": self.context}
        found["as_fast_as"] = self.as_fast_as
        return {name: value for name, value in found.items() if value}

    def recorded(self) -> tuple[Any, ...]:
        """For keys. Those of a plain size were stored before it had the later fields."""
        return tuple(self) if self.memory or self.as_fast_as else self[:4]


def is_planned(keywords: Mapping[str, Any]) -> bool:
    """Whether these ask for a plan, in place of a type."""
    return any(keywords.get(name) is not None for name in ("size", "fit_in", "as_fast_as"))


def _memory(value: Any) -> str:
    text = str(value).upper().replace(" ", "")
    if len(text) > _LONGEST:
        raise ValueError(f"at most {_LONGEST} characters")
    parse_size(text)
    return text


def _mixture(value: Any) -> str:
    if str(value).upper() not in TYPE_NAMES or str(value).upper() == "COPY":
        raise ValueError("a stock mixture such as Q4_K_M")
    return Recipe(str(value)).type


def _types(value: Any) -> tuple[str, ...]:
    wanted: set[str] = set()
    by_name = {name.upper(): kinds for name, kinds in families.BY_NAME.items()}
    for name in several(str, lambda text: text.upper().replace(",", " ").split())(value):
        if name not in families.ALL and name not in by_name:
            raise ValueError(f"K-quants, I-quants, legacy, or any of {', '.join(families.ALL)}")
        wanted.update(by_name.get(name, [name]))
    return tuple(kind for kind in families.ALL if kind in wanted)


_MEMORIES = Value(
    several(_memory, lambda text: [text]), "int | str | Iterable[int | str]", list[str]
)


class PlanOptions(Group):
    # fmt: off
    fit_in: Sequence[str] = option(
        "--fit-in MEMORY", _MEMORIES,
        "In place of --size: plan the best model whose weights, cache, buffers and projector fit "
        "in MEMORY, such as 12G.", (), panel="Planning")
    fit_context: int | None = option(
        "--fit-context TOKENS", integer(1, 1 << 22),
        "The context that --fit-in leaves room for. Default: 8192, or the model's limit if lower.",
        panel="Planning")
    as_fast_as: str | None = option(
        "--as-fast-as TYPE", Value(_mixture, "str"),
        "Plan a model that generates at least about as fast as this stock mixture on this machine.",
        panel="Planning")
    sensitivities: FilePath | None = option(
        "--sensitivities FILE", PATH,
        "The measurements that serve every size: read if FILE exists, else written there.",
        panel="Planning")
    only_types: Sequence[str] = option(
        "--only-types TYPES", Value(_types, "str | Iterable[str]", list[str]),
        "Choose only among these, with commas: K-quants, I-quants, legacy, or types' names.",
        families.ALL, panel="Planning")
    # fmt: on

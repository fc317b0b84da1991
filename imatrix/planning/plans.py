"""A plan for one size, and the recipe file that tells llama-quantize of it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from imatrix.options.recipe import Recipe
from imatrix.planning.allocation import FILL

PLANNED = "quantize.planned.size"  # A key of our own for the model's header.


@dataclasses.dataclass(frozen=True)
class PlanCheck:
    """The divergences of a plan and of its stock mixture, on text that was not measured on."""

    kld: float
    stock_kld: float
    difference_error: float | None
    within_noise: bool
    tokens: int

    @property
    def worse(self) -> bool:
        return not self.kld <= self.stock_kld  # NaN is worse too.


class Estimate(NamedTuple):
    """A model's size with its header, and its predicted divergence if all its types have one."""

    name: str
    file_bytes: int
    kld: float | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """A type for each tensor, for the best model of a size."""

    size: str
    types: Mapping[str, str]
    """By tensor."""
    tensor_bytes: Mapping[str, int]
    weights: int
    filled: float
    """The share of the size that is used."""
    predicted_kld: float | None
    """None if a tensor is pinned to a type that was not measured."""
    file_bytes: int
    """At most. A header's size depends on the names that it records."""
    stock: Estimate
    """The mixture that the size names, or else the largest that fits, encoded the standard way."""
    refined: bool
    """Whether it was planned for the errors that refining leaves."""
    recipe: Recipe
    check: PlanCheck | None = None

    @property
    def nbytes(self) -> int:
        """The size of the tensors, without the header."""
        return sum(self.tensor_bytes.values())

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def type(self) -> str:
        """The type to name to llama-quantize beside the recipe. It only labels the file."""
        return self.recipe.type

    @property
    def keys(self) -> dict[str, str]:
        return {PLANNED: self.size}

    @property
    def text(self) -> str:
        """For --tensor-type-file, which has no comments."""
        return "".join(f"{pattern}={kind.lower()}\n" for pattern, kind in self.recipe.tensor_type)

    def warnings(self) -> list[str]:
        found = []
        if self.filled < FILL:
            found.append(
                f"The plan fills only {math.floor(1000 * self.filled) / 10}% of {self.size}, since "
                "no better type fits in the rest."
            )
        if (check := self.check) and check.worse:
            remedy = f"use --type {self.stock.name}, or measure on more varied text"
            if self.stock.file_bytes > 1.01 * self.file_bytes:
                remedy = "that mixture is larger"
            found.append(
                f"The plan did worse than {self.stock.name} on held-out text"
                f"{', though within the noise' * check.within_noise}: its divergence is "
                f"{check.kld:.3g} against {check.stock_kld:.3g}; {remedy}."
            )
        return found

"""A plan for one size, and the recipe file that tells llama-quantize of it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from imatrix.ggml_types import FILE_TYPES
from imatrix.options.recipe import Recipe
from imatrix.stages.allocate.allocation import FILL

PLANNED = "quantize.planned.size"  # A key of our own for the model's header.


@dataclasses.dataclass(frozen=True)
class PlanCheck:
    """The divergences of a plan and of its stock mixture, on text that was not measured on."""

    kld: float
    stock_kld: float
    difference_error: float | None
    within_noise: bool
    tokens: int
    refined: bool = False
    """Whether both were refined for it."""
    replaced: bool = False
    """Whether the plan did worse, and gave way to the stock mixture."""

    @property
    def worse(self) -> bool:
        return not self.kld <= self.stock_kld  # NaN is worse too.


class Estimate(NamedTuple):
    """A model's size with its header, and its predicted divergence if all its types have one."""

    name: str
    file_bytes: int
    kld: float | None


class Fit(NamedTuple):
    """The memory that llama.cpp takes to run a model: its file, cache, buffers and projector."""

    context: int
    memory_bytes: int
    limit_bytes: int


class Speed(NamedTuple):
    """The tokens that a model should generate while a stock mixture generates one."""

    ratio: float
    mixture: str
    place: str
    """The processor on which the types were timed."""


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
    """On the text of `measured_on` alone. None if a pinned type was not measured."""
    file_bytes: int
    """At most. A header's size depends on the names that it records."""
    stock: Estimate
    """The mixture that the size names, or else the best that fits, encoded the standard way."""
    file_type: str
    """What the file calls itself: the type that is nearest its content."""
    refined: bool
    """Whether it was planned for the errors that refining leaves."""
    recipe: Recipe
    check: PlanCheck | None = None
    measured_on: Sequence[str] = ()
    fit: Fit | None = None
    """If it was planned for a memory."""
    speed: Speed | None = None
    """None if the types could not be timed."""
    as_fast_as: str | None = None
    is_stock: bool = False
    """Whether it has the stock mixture's types, because no plan was better."""

    @property
    def nbytes(self) -> int:
        """The size of the tensors, without the header."""
        return sum(self.tensor_bytes.values())

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def type(self) -> str:
        """For llama-quantize. It is `file_type`, or Q8_0 if that is one that takes no rules."""
        return self.recipe.type

    @property
    def keys(self) -> dict[str, str | int]:
        keys: dict[str, str | int] = {} if self.is_stock else {PLANNED: self.size}
        if self.file_type != self.type:
            keys["general.file_type"] = FILE_TYPES[self.file_type]
        return keys

    @property
    def text(self) -> str:
        """For --tensor-type-file, which has no comments."""
        return "".join(f"{pattern}={kind.lower()}\n" for pattern, kind in self.recipe.tensor_type)

    def warnings(self) -> list[str]:
        found = []
        check = self.check
        if self.filled < FILL and not (check and check.replaced):
            pace = f" and is as fast as {self.as_fast_as}" if self.as_fast_as else ""
            found.append(
                f"The plan fills only {math.floor(1000 * self.filled) / 10}% of {self.size}, since "
                f"no better type fits in the rest{pace}."
            )
        # Where no mixture fits, the plan is held against a larger one, which may well be better.
        room = self.file_bytes / self.filled / FILL
        comparable = self.stock.name == self.size or self.stock.file_bytes <= room
        if check and check.worse and (comparable or check.replaced or math.isnan(check.kld)):
            noise = ", though within the noise" if check.within_noise else ""
            outcome = "That mixture breaks one of your limits or pins, so the plan stays"
            if check.replaced:
                outcome = "That mixture takes the plan's place"
            found.append(
                f"The plan did worse than {self.stock.name} on held-out text{noise}: its "
                f"divergence is {check.kld:.3g} against {check.stock_kld:.3g}. {outcome}; "
                "measuring on more varied text may give a better one."
            )
        return found

"""What a refining run asks of its encoder, and what comes of it. Importable without the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.formats.header import TensorInfo

# Why a matrix keeps its standard encoding.
NO_BLOCKS = "its type has no blocks"
NO_INPUT = "it is never multiplied"
FEW_ROWS = "it saw too few rows"
FAILED = "its numbers failed"


class Inputs(NamedTuple):
    """What some weights were multiplied by. Each array has a slice for each expert or head."""

    products: NDArray[np.float32]  # Sums of x xᵀ.
    squares: NDArray[np.float64]
    counts: NDArray[np.int64]


class Conversion(NamedTuple):
    source: TensorInfo
    target: TensorInfo


class Job(NamedTuple):
    """Tensors that take the same inputs, or none."""

    conversions: Sequence[Conversion]
    inputs: Inputs | None = None


Outcomes = dict[str, dict[str, int]]  # By tensor: how many matrices were not refined, by reason.


@dataclass(frozen=True)
class Refinement:
    chunks: int
    datasets: list[str]
    refined: list[str]
    """The tensors in which at least one matrix was refined."""
    standard: Mapping[str, Mapping[str, int]]
    """By tensor, how many of its matrices kept their standard encoding, and why."""
    left_out: Mapping[int, str]
    """The chunks that were not finite, and the first weight that showed it."""
    encoding_seconds: float
    """The time beyond collecting, in this run."""


def slab_rows(columns: int) -> int:
    """A matrix is encoded so many rows at a time, whatever the number of threads."""
    return max(256, (1 << 19) // columns)

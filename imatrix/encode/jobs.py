"""What the writer asks of its encoder, and what comes of it. Importable without the engine."""

from collections.abc import Callable, Iterable, Sequence, Set
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.gathered import Gathered
from imatrix.formats.header import TensorInfo

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Subtract = Callable[[Floats, Floats, Floats], None]  # In place, the first less the others' product.
Spot = tuple[Path, int]  # A file, and an offset in it.

#: How much a rounding may amplify errors, as gptq.py explains.
STRETCH = 4  # Trained models reach 2 to 10 without it, and quiet inputs thousands.

# Why a matrix keeps its standard encoding.
NO_BLOCKS = "its type has no blocks"
NO_INPUT = "it is never multiplied"
FEW_ROWS = "it saw too few rows"
FAILED = "its numbers failed"

Reasons = dict[str, int]  # How many of a tensor's matrices kept it.
Written = dict[Spot, Reasons]  # For each tensor that was converted.


class Codec(Protocol):
    """One of ggml's types."""

    kind: int
    size: int  # Of a block, in values.

    def encode(self, values: Floats, importance: Floats | None) -> Bytes: ...

    def decode(self, data: Bytes) -> Floats: ...


Encode = Callable[[Floats, Codec, slice], Bytes]  # Of these rows of a matrix.


class Tools(NamedTuple):
    """What the encoder lends to a rounding."""

    # The sum of aᵀ b over the batches (a, b) that its argument gives. a may be b.
    products: Callable[[Callable[[], Iterable[tuple[Gathered, Gathered]]]], Floats]
    subtract: Subtract
    meanwhile: Callable[[Callable[[], Floats]], Future[Floats]]  # On another thread.


class Rounding(Protocol):
    """A way to encode that does better than ggml's standard one."""

    @property
    def matmul(self) -> str:
        """Who sums its products on the CPU, as in --matmul."""

    @property
    def device(self) -> str | None:
        """Where they are summed instead, if anywhere."""

    def prepare(self, matrix: int, size: int, kinds: Set[int], tools: Tools) -> Encode | str:
        """How to encode this expert or head in these types, whose blocks have `size`, or why not.

        A FloatingPointError, here or while encoding, also leaves it to the standard encoding.
        """


class Conversion(NamedTuple):
    """A tensor in one type, and every place where those bytes go."""

    source: TensorInfo
    type: int
    places: list[Spot]
    importances: Floats | None = None  # For the standard encoding: a row for each matrix.
    change: Callable[[Floats], Floats] | None = None  # Of rows that keep their type.


class Job(NamedTuple):
    """Tensors that take the same inputs, and so share what `rounding` prepares."""

    conversions: Sequence[Conversion]
    rounding: Rounding | None = None


FITTED_ROWS = 192  # A rounding is slower, so even a small matrix is shared among threads.


def slab_rows(columns: int) -> int:
    """A matrix is encoded so many rows at a time, whatever the number of threads."""
    return max(256, (1 << 19) // columns)


def fitting_bytes(tensor: TensorInfo) -> int:
    """The memory that a rounding takes for one matrix: its correlations, their factors, a shift."""
    columns, rows = tensor.shape[:2]
    return 8 * columns * (columns + min(rows, columns)) + 24_000 * columns


def fitted_at_once(tensor: TensorInfo, threads: int) -> int:
    return max(1, min(threads, tensor.matrices, (2 << 30) // fitting_bytes(tensor)))

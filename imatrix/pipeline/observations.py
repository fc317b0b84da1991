"""The rows that a weight was multiplied by, kept in a file so that no matrix of sums need be.

A file is a NumPy array with a record for each chunk. A record holds the input's rows `x`, and for
each product of a row with a matrix (an expert or a head) that `matrix`, its `row` and a `weight`.
A quantized model's record may also hold what it lacks against the original, and each product's
`share` in making up for that. This is the residual stream's `drift` for each token if the result
joins that stream, and otherwise the `gap` in each row of `x`.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from imatrix.engine.gathered import Gathered

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

LONGEST = 5  # Times the median length.
FIRST_TOKEN = 4  # Times the length of another's row.
_BATCH_VALUES = 1 << 22
_LEAST_BATCH = 1024


@np.errstate(all="ignore")
def lengths_of(x: Floats) -> NDArray[np.float64]:
    squares = np.einsum("ij,ij->i", x, x).astype(float)
    extreme = ~((squares > 1e-30) & (squares < np.inf))  # Only these need the slower float64.
    squares[extreme] = np.square(x[extreme], dtype=float).sum(axis=1)
    return np.asarray(np.sqrt(squares))


@np.errstate(all="ignore")
def shortening(lengths: NDArray[np.float64], longest: float = LONGEST) -> Floats:
    """A factor for each of a chunk's rows, which leaves none far longer than the usual one.

    A few tokens have inputs thousands of times the usual size, and would rule the correlations at
    the expense of all others. A row that is not finite gets 0.
    """
    usual = lengths[np.isfinite(lengths) & (lengths > 0)]
    limit = longest * np.median(usual) if len(usual) else 1
    return np.asarray(np.nan_to_num(limit / np.maximum(lengths, limit)), np.float32)


def emphases(positions: NDArray[np.int64]) -> Floats:
    """A factor for each token's row, by which it may also be longer than others.

    Every token attends to the first, so an error in that one's keys and values reaches them all.
    """
    return np.where(positions == 0, np.float32(FIRST_TOKEN), np.float32(1))


@np.errstate(all="ignore")
def shares(gates: Floats) -> Floats:
    """How much of a token's drift each of its experts is asked for, from a row of their gates.

    Experts can predict different parts of the drift, so their shares add up to more than one. They
    stop at two, where experts that all succeed would leave a drift as large as the one they met.
    """
    sizes = np.abs(gates)
    whole = np.maximum(np.linalg.norm(sizes, axis=1), sizes.sum(axis=1) / 2)
    return np.asarray(np.nan_to_num(sizes / whole[:, None]), np.float32)


class Record:
    """One of a file's `count` records. Each writer also writes the header, the same for all."""

    def __init__(
        self,
        path: Path,
        place: int,
        count: int,
        fields: Mapping[str, tuple[DTypeLike, tuple[int, ...]]],
    ) -> None:
        self._path = path
        self._kind: Any = np.dtype([(name, *field) for name, field in fields.items()])
        header = {"descr": self._kind.descr, "fortran_order": False, "shape": (count,)}
        with path.open("r+b") as file:
            np.lib.format.write_array_header_1_0(file, header)
            self._start = file.tell() + place * self._kind.itemsize

    def write(self, **fields: NDArray[Any]) -> None:
        with self._path.open("r+b") as file:
            for name, values in fields.items():
                kind, offset = self._kind.fields[name]
                file.seek(self._start + offset)
                file.write(np.ascontiguousarray(values, kind.base).reshape(kind.shape).data)


def rows_in(path: Path, place: int) -> Floats:
    """The `x` of one record, even while others are being written."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        kind: Any = np.lib.format.read_array_header_1_0(file)[2]
        field, offset = kind.fields["x"]
        file.seek(place * kind.itemsize + offset, 1)
        return np.frombuffer(file.read(field.itemsize), np.float32).reshape(field.shape)


class Observations:
    """A weight's inputs, with a file for each place where the model multiplies by it."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files

    @functools.cached_property
    def _by_matrix(self) -> list[tuple[Indices, NDArray[np.int32]]]:
        """For each file, its products sorted by their matrix, and those matrices."""
        found = []
        for path in self.files:
            matrices = _opened(path)["matrix"].ravel()
            order = np.argsort(matrices, kind="stable")
            found.append((order, matrices[order]))
        return found

    def _products(self, matrix: int) -> Iterator[tuple[Path, Indices]]:
        for path, (order, matrices) in zip(self.files, self._by_matrix, strict=True):
            first, last = np.searchsorted(matrices, np.array([matrix, matrix + 1], np.int32))
            yield path, order[first:last]

    def count(self, matrix: int) -> int:
        return sum(len(products) for _, products in self._products(matrix))

    def largest(self) -> float:
        """Of the rows' values as the model had them, without their sign."""
        tables = (_opened(path)["x"] for path in self.files)
        return max(float(max(table.max(), -table.min())) for table in tables)

    def lacks(self) -> str | None:
        """Whether it holds a "drift", a "gap" or neither."""
        names = _opened(self.files[0]).dtype.names
        return next((name for name in ("drift", "gap") if name in names), None)

    def batches(self, matrix: int, lacks: str | None = None) -> Iterator[tuple[Gathered, Gathered]]:
        """The matrix's inputs times their weights, each after what it `lacks`, or after itself."""
        for path, products in self._products(matrix):
            step = max(_LEAST_BATCH, _BATCH_VALUES // _opened(path)["x"].shape[2] // 256 * 256)
            for first in range(0, len(products), step):
                # Mapped anew each time, so that the pages that were read do not add up.
                yield _batch(_opened(path), products[first : first + step], lacks)


def _batch(records: Any, products: Indices, lacks: str | None) -> tuple[Gathered, Gathered]:
    chunks, places = np.divmod(products, records["row"].shape[1])
    rows = records["row"][chunks, places].astype(np.intp)
    x = Gathered(records["x"], chunks, rows, records["weight"][chunks, places])
    if lacks is None:
        return x, x
    if lacks == "drift":
        rows = places // (records["row"].shape[1] // records["drift"].shape[1])
    return Gathered(records[lacks], chunks, rows, records["share"][chunks, places]), x


def _opened(path: Path) -> Any:
    return np.load(path, mmap_mode="r", allow_pickle=False).view(np.ndarray)

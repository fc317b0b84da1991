"""Keeps a task's sums on the devices that hold the activations, so that only totals come back."""

import collections
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.operations import Operations, Resident, Unfit, device_of
from imatrix.engine.abi.tensor import Tensor, elements, rows
from imatrix.engine.compute import sums
from imatrix.engine.graph import routing
from imatrix.engine.graph.record import WeightUse
from imatrix.pipeline.accumulators import Squares, Totals

TOLERANCE = 1e-4
_CHECKED_COLUMNS = 2  # Whole rows would cost as many bytes as a batch on the host does.

_Key = tuple[str, tuple[int, ...], int, int]  # A weight, its matrices, a device, and 0 or 1.


class DeviceSums:
    """Raises `Unfit` if a device cannot sum, or disagrees with the host on a first chunk."""

    def __init__(self) -> None:
        self._devices: dict[int, Operations] = {}
        self._totals: dict[_Key, Resident] = {}
        self._rows: collections.Counter[_Key] = collections.Counter()  # Of those that hold sums.
        self._checked: set[object] = set()

    def add(self, parity: int, use: WeightUse, node: Tensor) -> None:
        """Even and odd batches have totals of their own, whose difference shows the error."""
        x = node.source(1)
        if (device := device_of(x)) not in self._devices:
            self._devices[device] = Operations(device)
        ops = self._devices[device]
        key = (use.weight, use.matrices, device, parity)
        layout = device, use.experts, len(use.matrices), x.type, x.shape, tuple(x.nb)
        routes = None if layout in self._checked else _routes(ops, node, use.experts)
        ops.begin()
        parts = sums.by_expert(ops, node) if use.experts else sums.by_matrix(ops, node)
        if key not in self._totals:
            self._totals[key] = ops.zeros({name: part.shape for name, part in parts.items()})
        totals = self._totals[key].tensors
        results = [ops.add_inplace(ops.alias(totals[name]), part) for name, part in parts.items()]
        self._rows[key] += math.prod(x.ne[1:]) // len(use.matrices) or 1

        if not routes:
            ops.compute(*results)
            return
        sample = sums.first_columns(ops, x, min(_CHECKED_COLUMNS, x.ne[0]))
        ops.compute(*parts.values(), sample, *results)
        if np.isfinite(values := rows(sample)).all():  # Else the chunk will be left out.
            if not _agree(values, routes, parts):
                raise Unfit(f"{ops.name} disagrees with the host on the sums for {use.weight}")
            self._checked.add(layout)

    def drain(self, into: Squares) -> str | None:
        """Moves the totals to the host. Names a weight whose sums are not finite, if any."""
        culprit = None
        for parity in (0, 1):
            for key in [key for key in self._rows if key[3] == parity]:
                found = {n: _values(t) for n, t in self._totals[key].tensors.items()}
                counts = found.get("counts", np.full(len(key[1]), self._rows.pop(key)))
                shape = len(key[1]), -1
                into.add_totals(
                    *key[:2],
                    Totals(
                        found["squares"].reshape(shape),
                        found["sums"].reshape(shape),
                        np.rint(counts).astype(np.int64).ravel(),
                    ),
                )
                self._totals[key].clear()
            culprit = culprit or into.end_batch(parity)
        return culprit

    def discard(self) -> None:
        """Forgets what has not been drained, and frees all that is on the devices."""
        self._rows.clear()
        while self._totals:
            self._totals.popitem()[1].close()
        while self._devices:
            self._devices.popitem()[1].close()


def _routes(ops: Operations, node: Tensor, experts: bool) -> routing.Routing:
    """The experts' ids are a view with room for all experts, so they are gathered first."""
    if not experts:
        return routing.route(node)
    ops.begin()
    ops.compute(ids := sums.first_columns(ops, node.source(2), node.source(2).ne[0]))
    return routing.by_expert(rows(ids).astype(np.int32), node.source(0).ne[2], node.source(1).ne[1])


def _values(tensor: Tensor) -> NDArray[np.float32]:
    return np.asarray(elements(tensor))


def _agree(
    sample: NDArray[np.float32],
    routes: routing.Routing,
    parts: Mapping[str, Tensor],
) -> bool:
    """Whether the device's sums for the first columns are those that the host finds."""
    found = {name: _values(part) for name, part in parts.items()}
    width = sample.shape[1]
    if not np.isfinite(found["squares"]).all():  # The task is then done again on the host.
        return True
    counts = np.diff(routes.bounds)
    x = sample.astype(float)
    squares, totals = np.zeros((2, len(counts), width))
    for matrix, inputs, _ in routes.groups():
        squares[matrix] = (x[inputs] ** 2).sum(axis=0)
        totals[matrix] = x[inputs].sum(axis=0)
    scale = squares + 1e-6 * squares.max(axis=0) + 1e-30
    gaps = [
        (found["squares"][0, 0, :, :width] - squares) / scale,
        (found["sums"][0, 0, :, :width] - totals) / np.sqrt(scale * np.maximum(counts, 1)[:, None]),
        found.get("counts", counts).ravel() - counts,
    ]
    return all(np.abs(gap).max() <= TOLERANCE for gap in gaps)

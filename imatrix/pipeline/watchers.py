"""In a worker: writes down what one chunk brings to a site, as observations.py describes it."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from imatrix.engine.abi.tensor import Tensor, elements, rows
from imatrix.engine.graph.record import WeightUse
from imatrix.engine.graph.routing import Routing
from imatrix.pipeline import observations
from imatrix.pipeline.messages import Watch
from imatrix.pipeline.observations import Floats, emphases, lengths_of, shortening
from imatrix.pipeline.positions import Positions
from imatrix.store.outputs import on_disk


class Watcher:
    """Nothing that it writes is NaN or infinite."""

    def __init__(
        self, watch: Watch, place: int, places: int, positions: Positions, stream: Floats | None
    ) -> None:
        """`stream` is the original's residual stream where the site's result joins it, if known."""
        self._watch = watch
        self._place = place
        self._places = places
        self._emphases = emphases(positions.tokens())
        self._stream = stream
        self._gates: Floats = np.ones(1, np.float32)

    @np.errstate(all="ignore")
    def inputs(self, use: WeightUse, x: Floats, routes: Routing) -> None:
        # Over all experts together, since one of them may get nothing but the long rows.
        lengths = lengths_of(x)
        factors = _factors(lengths, self._emphases)
        back = np.argsort(routes.outputs)
        matrices = np.array([-1, *use.matrices], np.int32)
        row = routes.inputs[back].astype(np.int32)
        self._lengths = lengths[row]
        fields = {
            "x": _finite(x, factors),
            "matrix": np.repeat(matrices, np.diff(routes.bounds, prepend=0))[back],
            "row": row,
            "weight": factors[row],
        }
        # Where each expert has rows of its own, the original may have chosen other experts.
        is_routed = len(use.matrices) > 1 and len(row) == len(x)
        if self._watch.original and not is_routed:
            gap = observations.rows_in(self._watch.original, self._place) - x
            share = factors * shortening(lengths_of(gap) * factors / self._emphases)
            fields["gap"] = _finite(gap, share)
            fields["share"] = share[row]
        layout: dict[str, tuple[DTypeLike, tuple[int, ...]]] = {
            name: (values.dtype, values.shape) for name, values in fields.items()
        }
        if self._stream is not None:
            layout["drift"] = np.float32, self._stream.shape
            layout["share"] = np.float32, row.shape
        with on_disk(self._watch.path.parent):
            self._record = observations.Record(self._watch.path, self._place, self._places, layout)
        self._write(**fields)

    def gate(self, node: Tensor) -> None:
        self._gates = self._gates * np.nan_to_num(elements(node.source(1))).ravel()

    @np.errstate(all="ignore")
    def join(self, factor: float, node: Tensor) -> None:
        assert self._stream is not None
        drift = self._stream - rows(node)
        gates = np.broadcast_to(factor * self._gates, self._lengths.shape).reshape(len(drift), -1)
        # The norms that follow make an error count less in a token whose stream is long.
        tokens = shortening(lengths_of(self._stream), 2)[:, None]
        first = emphases(np.arange(len(drift)))[:, None]
        weight = tokens * _factors(self._lengths.reshape(gates.shape) * tokens, first)
        limits = shortening(lengths_of(drift) * (weight / first).max(axis=1))
        share = weight * observations.shares(gates) * limits[:, None]
        self._write(weight=weight * gates, drift=_finite(drift, limits), share=share)

    def _write(self, **fields: NDArray[Any]) -> None:
        with on_disk(self._watch.path.parent):
            self._record.write(**fields)


def _factors(lengths: NDArray[np.float64], emphasis: Floats) -> Floats:
    return emphasis * shortening(lengths / emphasis)


def _finite(values: Floats, factors: Floats) -> Floats:
    """A factor of 0 alone would leave a NaN."""
    return values if factors.all() else np.where(factors[:, None] == 0, np.float32(0), values)

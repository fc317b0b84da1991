"""In a worker: each weight's input rows go to the caller as they appear, in place of being summed.

Sending waits until the caller has room, so the engine never runs far ahead of a slow reader.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from imatrix.pipeline.positions import NOWHERE, Positions
from imatrix.pipeline.stats import Chunk
from imatrix.workers import serving

if TYPE_CHECKING:  # The caller needs `Batch`, and never loads the engine.
    from imatrix.engine.graph.hook import Sink
    from imatrix.engine.graph.plan import NodePlan
    from imatrix.engine.graph.record import WeightUse
    from imatrix.engine.graph.routing import Routing

Integers = NDArray[np.int64]

BATCH_BYTES = 4 << 20


@dataclasses.dataclass(eq=False)
class Batch:
    """Some of the rows that one weight is multiplied by. The other arrays have a value a row."""

    name: str
    """The weight's, as in an `Imatrix`."""
    rows: NDArray[np.float32]
    """Shaped (rows, columns)."""
    matrix: Integers
    """The expert or head that multiplies the row, or 0 for an ordinary weight."""
    chunk: Integers
    """The chunk's number in the text, as `from_chunk` counts."""
    position: Integers
    """In the chunk, or -1 for a row that is not one token's, such as a pooled one."""
    token: Integers
    """The id of the chunk's token at that position, or -1."""


class Sender:
    def __init__(self, plans: Mapping[int, "NodePlan"], size: int, step: int, nextn: bool) -> None:
        """`plans` are by the chunks in a batch. A graph takes at most `step` tokens."""
        self._plans = plans
        self._sites = {}
        for width, plan in plans.items():
            # The engine may give each chunk of a batch a graph of its own, and the shapes tell.
            ways = [_sites(plan, width * size, each, nextn) for each in (step, min(step, size))]
            self._sites[width] = min(ways, key=_unplaced)

    def tells_chunks_apart(self, width: int) -> bool:
        return not _unplaced(self._sites[width])

    def sink(self, chunks: Sequence[Chunk], window: range) -> "Sink":
        """For one pass of these chunks through the window."""
        plan = self._plans[len(chunks)]
        # Only a model that is not streamed has several chunks in a batch.
        window = window if len(chunks) == 1 else range(len(plan.nodes))
        sites = (site for index, site in self._sites[len(chunks)].items() if index in window)
        numbers = np.array([chunk.number for chunk in chunks], np.int64)
        ids = np.stack([chunk.tokens for chunk in chunks]).astype(np.int64)

        def send(use: "WeightUse", x: NDArray[np.float32], routes: "Routing") -> None:
            tokens = next(sites).tokens()
            matrices = np.repeat(np.array(use.matrices, np.int64), np.diff(routes.bounds))
            inputs = routes.inputs[routes.bounds[0] :]  # Those before go to no expert.
            most = max(1, BATCH_BYTES // (x.shape[1] * x.itemsize))
            for start in range(0, len(inputs), most):
                some = inputs[start : start + most]
                placed = tokens[some] != NOWHERE
                place, position = np.divmod(np.maximum(tokens[some], 0), ids.shape[1])
                batch = Batch(
                    name=use.weight,
                    rows=_taken(x, some),
                    matrix=matrices[start : start + most],
                    chunk=numbers[place],
                    position=np.where(placed, position, NOWHERE),
                    token=np.where(placed, ids[place, position], NOWHERE),
                )
                serving.report(batch)

        return send


def _taken(x: NDArray[np.float32], rows: Integers) -> NDArray[np.float32]:
    """Without gaps. Neighbouring rows can be sent straight from the engine's memory."""
    if (np.diff(rows) == 1).all():
        return np.ascontiguousarray(x[rows[0] : rows[-1] + 1])
    return np.ascontiguousarray(x[rows])


def _unplaced(sites: Mapping[int, Positions]) -> int:
    return sum(site.axes is None for site in sites.values())


def _sites(plan: "NodePlan", tokens: int, step: int, nextn: bool) -> dict[int, Positions]:
    """For each node whose rows the hook hands over, in their order."""
    series = collections.defaultdict(list)
    for index, use in plan.summed.items():
        if plan.owners[use.weight] == use.weight:
            series[plan.nodes[index].stage, use.weight].append(index)
    sites = {}
    for (stage, _), indices in series.items():
        # A NextN layer runs last, and has no row for the first token.
        opening = int(nextn and stage == plan.nodes[-1].stage)
        starts = range(opening, tokens, step)
        # A long chunk takes several graphs, and each may use a weight several times.
        times, uneven = divmod(len(indices), len(starts))
        for turn, index in enumerate(indices):
            first = 0 if uneven else starts[turn // times]
            count = None if uneven else min(step, tokens - first)
            sites[index] = Positions.of(plan.nodes[index], count, first)
    return dict(sorted(sites.items()))

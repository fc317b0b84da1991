"""Finds the residual stream in a graph, and the weights that write to it."""

from collections.abc import Sequence
from typing import NamedTuple

from imatrix.engine.graph.record import Node, Role


class Landing(NamedTuple):
    """A weight's output is added to the stream at the node `join`, times `factor` and the gates."""

    join: int
    factor: float
    gates: tuple[int, ...]  # The nodes that multiply each row by a number, such as a router's.


def joins(nodes: Sequence[Node], live: Sequence[bool]) -> list[int]:
    """The sums that a norm reads. In a transformer, one ends each attention and feed-forward."""
    writers: dict[int | None, int] = {}
    found = set()
    for index, node in enumerate(nodes):
        if not live[index]:
            continue
        if node.role is Role.NORM:
            found |= {writers[storage] for storage in node.reads if storage in writers}
        if node.role is Role.SUM:
            writers[node.writes] = index
    return sorted(found)


def landing(nodes: Sequence[Node], use: int, join: int) -> Landing | None:
    """If all that happens to the result of the node `use` on its way to `join` is linear."""
    reached = {nodes[use].writes}
    factor = 1.0
    gates = []
    for index in range(use + 1, join + 1):
        node = nodes[index]
        if node.writes is None or not node.reads & reached:
            continue
        if node.role not in (Role.LINEAR, Role.SUM, Role.GATE):
            return None
        if node.role is Role.GATE:
            if node.size != nodes[use].size:  # The result is not what is gated, but the gate.
                return None
            gates.append(index)
        reached.add(node.writes)
        factor *= node.factor
    fits = nodes[join].writes in reached and not nodes[use].size % nodes[join].size
    return Landing(join, factor, tuple(gates)) if fits else None

"""Decides what happens at each node: computed, skipped, multiplied by us, summed, carried over.

A plan covers a window of the nodes, which is all of them unless the model is streamed.
"""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Set
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from imatrix.engine.abi.tensor import Tensor
    from imatrix.engine.compute.attention import Spans
    from imatrix.engine.graph.record import Node, WeightUse


@dataclasses.dataclass(slots=True)
class NodeAction:
    op: int
    compute: bool = False  # By the engine.
    backend: str | None = None  # By us.
    spans: "Spans | None" = None  # Attention, by us.
    attention: str = "ggml"  # How we do that.
    weighting: bool = False  # A product of rows and numbers, by us.
    collect: "WeightUse | None" = None
    restore: bool = False  # Its result comes from an earlier window.
    save: bool = False  # A later window needs its result.
    release: tuple[tuple[int, int], ...] = ()  # Mapped weights that it has looked rows up in.
    lasting: bool = False  # It writes to a cache or a state, which outlasts the graph.
    before: "Callable[[Tensor], None] | None" = None  # Called before the engine computes it.
    extras: "tuple[Callable[[Tensor], None], ...]" = ()  # Called before its result is saved.
    visit: bool = False  # Whether any of that takes a call once the node's turn has come.

    @property
    def replaced(self) -> bool:
        return bool(self.backend or self.spans is not None or self.weighting)


class Steps(list[NodeAction]):
    """An action for each node. Only those in `own` do anything, and other plans share the rest."""

    def __init__(self, skipping: Iterable[NodeAction], own: Iterable[int]) -> None:
        super().__init__(skipping)
        self.own = set(own)
        for index in self.own:
            self[index] = NodeAction(self[index].op)

    def visited(self, index: int) -> NodeAction:
        if index not in self.own:
            self.own.add(index)
            self[index] = NodeAction(self[index].op)
        self[index].visit = True
        return self[index]

    def after(self, index: int, extra: "Callable[[Tensor], None]") -> None:
        self.visited(index).extras += (extra,)

    def save(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.visited(index).save = True


class Change(NamedTuple):
    """What other weights alter in a window."""

    nodes: list[int]
    inputs: list[int]  # The unaltered nodes whose results those read.


class NodePlan:
    def __init__(
        self, nodes: "list[Node]", wanted: Callable[[str, int], bool], scored_stage: int | None
    ) -> None:
        """Sums the weights that are `wanted` in a stage. `scored_stage` must yield its logits."""
        self.nodes = nodes
        self._skipping = [NodeAction(node.op) for node in nodes]
        # Images and sound come in before the first multiplication, so every pass sees those nodes.
        self._opening = range(next((i for i, node in enumerate(nodes) if node.use), 0))
        self.summed = {
            index: node.use
            for index, node in enumerate(nodes)
            if node.use and wanted(node.use.weight, node.stage)
        }
        inputs: dict[str, list[object]] = {}
        for use in self.summed.values():
            inputs.setdefault(use.weight, []).append(use.input)
        first: dict[object, str] = {}
        # q, k and v take the same rows, as do gate and up: the first is summed for them all.
        self.owners = {name: first.setdefault(tuple(same), name) for name, same in inputs.items()}

        self.last_use = {use.weight: index for index, use in self.summed.items()}
        self.scored = [i for i, n in enumerate(nodes) if n.output and n.stage == scored_stage]
        roots = set(self.scored)
        needed = set[int]()
        self.live = [False] * len(nodes)
        self._last_read: dict[int, int] = {}
        for index, node in reversed(list(enumerate(nodes))):
            self.live[index] = index in roots or node.writes in needed
            if self.live[index] or index in self.summed:
                needed |= node.reads
                for storage in node.reads:
                    self._last_read.setdefault(storage, index)

        # For each node, the last cut across which a chunk carries its result.
        self._carried_until = np.full(len(nodes), -1)
        rewritten: dict[int, int] = {}
        for index, node in reversed(list(enumerate(nodes))):
            if self.live[index] and node.writes is not None:
                read = self._last_read.get(node.writes, -1)
                self._carried_until[index] = min(read, rewritten.get(node.writes, read))
                rewritten[node.writes] = index

    def uses(self, window: range) -> "list[WeightUse]":
        """The multiplications in a window whose rows are summed."""
        return [
            use
            for index, use in self.summed.items()
            if index in window and self.owners[use.weight] == use.weight
        ]

    def weights(self, window: range) -> set[str]:
        """The weights that computing a window reads."""
        return set().union(*(self.nodes[i].weights for i in window if self.live[i]))

    def idle(self) -> set[str]:
        """The weights of which a chunk reads nothing, or only a few rows."""
        busy = (self.nodes[i].use for i, live in enumerate(self.live) if live)
        every = set().union(*(node.weights for node in self.nodes))
        return every - {use.weight for use in busy if use}

    def carried(self, cut: int) -> list[int]:
        """The nodes before a cut that were the last to write something that is read after it."""
        return np.flatnonzero(self._carried_until[:cut] >= cut).tolist()

    def carried_sizes(self, cut: int) -> dict[int, int]:
        return {index: self.nodes[index].size for index in self.carried(cut)}

    def change(self, window: range, weights: Set[str]) -> Change:
        writers = {self.nodes[index].writes: index for index in self.carried(window.start)}
        altered = set[int]()
        inputs = set[int]()
        for index in window:
            node = self.nodes[index]
            if not self.live[index]:
                continue
            sources = {writers[storage] for storage in node.reads if storage in writers}
            if not (altered.isdisjoint(sources) and weights.isdisjoint(node.weights)):
                altered.add(index)
                inputs |= sources
            writers[node.writes] = index
        inputs.update(self.carried(window.stop), (i for i in self.scored if i in window))
        return Change(sorted(altered), sorted(inputs - altered))

    def steps(
        self,
        window: range,
        backends: Mapping[str, str],
        tables: Mapping[str, tuple[int, int]],
        cut: int | None = None,
        change: Change | None = None,
    ) -> Steps:
        """With a `cut` inside the window, what is saved is what a chunk carries there.

        With a `change`, only its nodes are computed, and its inputs are restored.
        """
        computed = change.nodes if change else window
        restored = change.inputs if change else self.carried(window.start)
        saved = self.carried(window.stop if cut is None else cut)
        steps = Steps(self._skipping, {*self._opening, *computed, *restored, *saved})
        for index in computed:
            step = steps[index]
            node = self.nodes[index]
            if (use := node.use) and self.live[index] and use.replaceable:
                chosen = backends.get(use.kind, "ggml")
                step.backend = None if chosen == "ggml" else chosen
            step.attention = backends.get("attention", "ggml")
            if self.live[index] and step.attention != "ggml":
                step.spans = node.spans
            step.release = tuple(tables[name] for name in node.weights & tables.keys())
            step.weighting = self.live[index] and node.weighting
            step.compute = self.live[index] and not step.replaced
            if use and index in self.summed and self.owners[use.weight] == use.weight:
                step.collect = use
        # Restoring at the writer's own turn needs no knowledge of how the engine reuses memory.
        for index in restored:
            steps[index].restore = True
        for index in saved:
            steps[index].save = True
        for index in steps.own:
            step = steps[index]
            step.lasting = (self.nodes[index].writes or 0) < 0
            work = step.replaced or step.collect
            step.visit = bool(work or step.restore or step.save or step.release)
        return steps

    def windows(
        self, costs: Mapping[str, int], room: int, start: int = 0, ends: Container[int] = ()
    ) -> list[range]:
        """Windows from `start` on whose weights' costs fit `room`, cut where little is carried.

        A window that has multiplied by a weight goes no further than the next node in `ends`.
        """
        crossing = [0] * (len(self.nodes) + 1)
        seen = set()
        for index, node in enumerate(self.nodes):
            if self.live[index] and node.writes is not None and node.writes not in seen:
                seen.add(node.writes)
                crossing[index + 1] += node.size
                crossing[max(index, self._last_read.get(node.writes, 0)) + 1] -= node.size
        crossing = list(itertools.accumulate(crossing))

        windows: list[range] = []
        while start < len(self.nodes):
            held = set[str]()
            cost = 0
            candidates = []
            for stop in range(start + 1, len(self.nodes) + 1):
                added = self._touched(stop - 1) - held
                if added and held and cost + sum(costs[name] for name in added) > room:
                    break
                held |= added
                cost += sum(costs[name] for name in added)
                candidates.append((cost, stop))
                if stop - 1 in ends and not self.summed.keys().isdisjoint(range(start, stop)):
                    candidates = candidates[-1:]
                    break
            else:
                return [*windows, range(start, len(self.nodes))]
            # By the bytes carried for the weights got through: one short window may bring all
            # later ones into step with the layers.
            _, stop = min(
                (candidate for candidate in candidates if candidate[0]),
                key=lambda candidate: (crossing[candidate[1]] / candidate[0], -candidate[1]),
            )
            windows.append(range(start, stop))
            start = stop
        return windows

    def _touched(self, index: int) -> set[str]:
        return self.nodes[index].weights if self.live[index] or index in self.summed else set()

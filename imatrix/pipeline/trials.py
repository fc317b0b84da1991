"""In a worker: runs chunks through parts of a window, with some weights quantized or none."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import blocks
from imatrix.engine.abi.stand_ins import StandIns
from imatrix.engine.abi.tensor import Tensor, elements, fill, memory, rows
from imatrix.engine.compute import matmul
from imatrix.engine.graph import residual, routing
from imatrix.engine.graph.hook import ForwardPass, Hook
from imatrix.engine.graph.plan import Change, NodeAction, NodePlan, Steps
from imatrix.engine.graph.record import Role, WeightUse
from imatrix.engine.model.stages import Stages
from imatrix.formats.model import EMBEDDINGS, OUTPUT
from imatrix.ggml_types import F16
from imatrix.media import is_scorable
from imatrix.pipeline.accumulators import Squares
from imatrix.pipeline.effects import Predictions, drift, judged_tokens
from imatrix.pipeline.messages import Copy, Effect, Replay, Replayed, Setup, Site, Trial
from imatrix.pipeline.observations import Floats
from imatrix.pipeline.positions import Positions
from imatrix.pipeline.stats import Chunk, ChunkStats
from imatrix.pipeline.sums import unpacked
from imatrix.pipeline.watchers import Watcher
from imatrix.store.outputs import on_disk

Carried = dict[int, NDArray[np.uint8]]


class Trials:
    def __init__(
        self,
        setup: Setup,
        plan: NodePlan,
        tables: Mapping[str, tuple[int, int]],
        hook: Hook,
        multiplier: matmul.Multiplier,
    ) -> None:
        self._setup = setup
        self._plan = plan
        self._tables = tables
        self._hook = hook
        self._multiplier = multiplier
        self._sizes = functools.lru_cache(8)(plan.carried_sizes)
        self.stand_ins = StandIns()
        self.joins = residual.joins(plan.nodes, plan.live)
        self._landings: dict[int, residual.Landing] = {}
        leaders = set(plan.owners.values())
        self.sites = [self._site(i) for i, use in plan.summed.items() if use.weight in leaders]
        self._logits = max(plan.scored, default=-1)

    def _site(self, index: int) -> Site:
        nodes = self._plan.nodes
        join = next((join for join in self.joins if join > index), None)
        found = residual.landing(nodes, index, join) if join else None
        if found:
            self._landings[index] = found
        inputs = 4 * nodes[index].input_values
        lacking = max(inputs, nodes[found.join].size if found else 0)
        carried = sum(self._plan.carried_sizes(index).values())
        weight = self._plan.summed[index].weight
        return Site(index, weight, found.join if found else None, inputs, lacking, carried)

    def run(self, replay: Replay, stages: Stages) -> Replayed:
        """It ends at a chunk whose sums are not finite."""
        uses = self._plan.uses(replay.window) if replay.trials[0].summed else ()
        sums = Squares(uses, self._setup.shapes)
        changes = [self._change(trial, replay.trials[0]) for trial in replay.trials]
        effects: list[list[Effect]] = []
        for place, chunk in enumerate(replay.chunks, replay.first):
            effects.append([])
            known: Carried = {}
            base = None
            for trial, change in zip(replay.trials, changes, strict=True):
                steps = self._steps(trial, change)
                carried = dict(known)
                if not change:
                    carried = self._read(trial.source, place, trial.nodes.start)
                if trial.summed:
                    steps.save(index for each in filter(None, changes) for index in each.inputs)
                    known = carried
                moved = self._try(replay, place, trial, steps, carried, sums, stages)
                if culprit := sums.end_batch(chunk.position):
                    return Replayed([], ChunkStats(left_out={chunk.number: culprit}))
                divergence = None
                if self._logits in trial.nodes:
                    logits = _judged(chunk, stages)
                    base = base or Predictions(logits)
                    divergence = None if trial.summed else base.divergence(logits)
                effects[-1].append(Effect(moved, divergence))
        return Replayed(effects, sums.stats())

    def _change(self, trial: Trial, first: Trial) -> Change | None:
        """For a trial that may take the original's results for all that it leaves as it was.

        A device computes them sooner than they cross the bus.
        """
        is_alike = (trial.source, trial.nodes) == (first.source, first.nodes)
        if not (first.summed and is_alike and trial.copies) or self._setup.offloading:
            return None
        return self._plan.change(trial.nodes, trial.copies.keys())

    def _steps(self, trial: Trial, change: Change | None) -> Steps:
        steps = self._plan.steps(trial.nodes, self._setup.backends, self._tables, trial.cut, change)
        for index in change.nodes if change else trial.nodes:
            step = steps[index]
            node = self._plan.nodes[index]
            if not trial.summed:
                step.collect = None
            if not self._plan.live[index]:
                continue
            if node.use:
                self._substitute(step, node.use, trial.copies.get(node.use.weight), index)
            elif node.role is Role.LOOKUP:
                for name in node.weights & trial.copies.keys():
                    shape = self._setup.shapes[name]
                    steps.after(index, functools.partial(_look_up, trial.copies[name], shape))
        return steps

    def _try(
        self,
        replay: Replay,
        place: int,
        trial: Trial,
        steps: Steps,
        carried: Carried,
        sums: Squares,
        stages: Stages,
    ) -> float | None:
        """Gives the residual stream's drift, if the trial tells it."""
        chunk = replay.chunks[place - replay.first]
        end = replay.window.stop
        original = self._read(trial.original, place, end)
        watchers = {
            index: self._watcher(steps, index, trial, place, replay.places, original)
            for index in trial.watched
        }

        def sink(use: WeightUse, x: Floats, routes: routing.Routing) -> None:
            if trial.summed:
                sums.add(use, x, routes)
            if forward.index in watchers:
                watchers[forward.index].inputs(use, x, routes)

        forward = ForwardPass(steps, sink, self._multiplier, carried)
        # On the host only the caches that were written are cleared, whatever the depth.
        clears = self._setup.offloading
        with self._hook.following(forward):
            stages.run(
                chunk.tokens[None], stop=trial.nodes.stop + 1, clears=clears, media=[chunk.media]
            )
        for cache in () if clears else forward.caches:
            memory(cache).fill(0)
        cut = trial.nodes.stop if trial.cut is None else trial.cut
        if trial.target:
            with on_disk(trial.target.parent), trial.target.open("r+b") as file:
                file.seek(place * sum(self._sizes(cut).values()))
                file.writelines(carried[index].data for index in self._sizes(cut))
        if cut != end or end - 1 not in self.joins or end - 1 not in original:
            return None
        shape = -1, self._plan.nodes[end - 1].width
        return drift(*(each[end - 1].view("f4").reshape(shape) for each in (original, carried)))

    def _read(self, path: Path | None, place: int, cut: int) -> Carried:
        if path is None:
            return {}
        sizes = self._sizes(cut)
        with on_disk(path.parent), path.open("rb") as file:
            file.seek(place * sum(sizes.values()))
            return unpacked(file.read(sum(sizes.values())), sizes)

    def _substitute(self, step: NodeAction, use: WeightUse, copy: Copy | None, index: int) -> None:
        shape = self._setup.shapes[use.weight]
        is_head = use.weight in (OUTPUT, *EMBEDDINGS) and index <= self._logits
        if use.replaceable and (copy or (is_head and step.backend)):
            # As exactly as the original is multiplied, so that only the weights make a difference.
            backend = step.backend
            if copy or not backend:
                is_blas = "blas" in self._setup.backends.values()
                backend = "blas" if is_blas else matmul.narrowest(F16)
            step.compute = False
            step.backend = None
            step.extras = (functools.partial(self._multiply, backend, use, copy, is_head),)
            step.visit = True
        elif copy and use.on_device:
            read = functools.partial(_mapped, copy, shape)
            step.before = lambda node: self.stand_ins.put_in(
                node, use.weight, use.layout, copy, copy.type, read
            )
            step.extras = (self.stand_ins.take_out,)
            step.visit = True

    def _multiply(
        self, backend: str, use: WeightUse, copy: Copy | None, is_head: bool, node: Tensor
    ) -> None:
        weight = Tensor.from_buffer_copy(node.source(0))
        if copy:
            data = _mapped(copy, self._setup.shapes[use.weight])
            first, *strides = use.layout
            weight.type = copy.type
            weight.data = data[first:].ctypes.data
            weight.nb[1:] = [stride * data.shape[1] for stride in strides]
        x = rows(node.source(1))
        routes = routing.route(node)
        if is_head and len(x) == self._setup.size:  # No other logits are read.
            tokens = np.arange(len(x), dtype=np.int64)[judged_tokens(len(x))].copy()
            routes = routing.Routing(tokens, tokens, np.array([0, len(tokens)], np.int64))
        self._multiplier.multiply(backend, node, x, routes, weight)

    def _watcher(
        self, steps: Steps, index: int, trial: Trial, place: int, places: int, original: Carried
    ) -> Watcher:
        found = self._landings.get(index)
        stream = None
        if found and found.join in original:
            width = self._plan.nodes[found.join].width
            stream = original[found.join].view(np.float32).reshape(-1, width)
        positions = Positions.of(self._plan.nodes[index], self._setup.size)
        watcher = Watcher(trial.watched[index], place, places, positions, stream)
        steps.visited(index).collect = self._plan.summed[index]
        if found and stream is not None:
            for gate in found.gates:
                steps.after(gate, watcher.gate)
            steps.after(found.join, functools.partial(watcher.join, found.factor))
        return watcher


def _judged(chunk: Chunk, stages: Stages) -> Floats:
    tokens = judged_tokens(len(chunk.tokens))
    logits = stages.logits(tokens.start, tokens.stop - tokens.start)[:: tokens.step]
    if chunk.media:
        logits = logits[np.append(is_scorable(chunk.tokens), False)[tokens]]
    return logits


def _mapped(copy: Copy, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    size = math.prod(shape[1:]), blocks.row_bytes(copy.type, shape[0])
    return np.memmap(copy.path, np.uint8, "r", copy.offset, size)


def _look_up(copy: Copy, shape: tuple[int, ...], node: Tensor) -> None:
    if node.source(0).shape == shape:
        ids = elements(node.source(1)).ravel()
        fill(node, blocks.Blocks(copy.type).decode(_mapped(copy, shape)[ids]))

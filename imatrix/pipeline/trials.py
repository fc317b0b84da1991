"""In a worker: runs a chunk through parts of a window again, with some weights quantized."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import blocks
from imatrix.engine.abi.residence import Residence
from imatrix.engine.abi.tensor import Tensor, elements, fill, rows
from imatrix.engine.compute import matmul
from imatrix.engine.graph import residual, routing
from imatrix.engine.graph.hook import ForwardPass, Hook
from imatrix.engine.graph.plan import NodeAction, NodePlan
from imatrix.engine.graph.record import Role
from imatrix.engine.model.stages import Stages
from imatrix.ggml_types import F16
from imatrix.media import is_scorable
from imatrix.pipeline import observations
from imatrix.pipeline.messages import Copy, Effect, Replay, Setup, Site, Trial
from imatrix.pipeline.observations import Floats, shortening
from imatrix.pipeline.sums import unpacked
from imatrix.store.outputs import on_disk

Carried = dict[int, NDArray[np.uint8]]

_SLICE = 200_000  # Values that are worked on at a time.


class Trials:
    def __init__(
        self,
        setup: Setup,
        plan: NodePlan,
        tables: Mapping[str, tuple[int, int]],
        hook: Hook,
        multiplier: matmul.Multiplier,
        residence: Residence | None,
    ) -> None:
        self._setup = setup
        self._plan = plan
        self._tables = tables
        self._hook = hook
        self._multiplier = multiplier
        self._residence = residence
        self._sizes = functools.lru_cache(8)(plan.carried_sizes)
        self._on_device: dict[str, Copy] = {}
        self.joins = residual.joins(plan.nodes, plan.live)
        self._landings: dict[int, residual.Landing] = {}
        leaders = set(plan.owners.values())
        self.sites = [self._site(i) for i, use in plan.summed.items() if use.weight in leaders]

    def _site(self, index: int) -> Site:
        nodes = self._plan.nodes
        join = next((join for join in self.joins if join > index), None)
        found = residual.landing(nodes, index, join) if join else None
        if found:
            self._landings[index] = found
        nbytes = 4 * nodes[index].input_values + (nodes[found.join].size if found else 0)
        return Site(index, self._plan.summed[index].weight, found.join if found else None, nbytes)

    def forget_device(self) -> None:
        """It has been given another window's weights."""
        self._on_device = {}

    def run(self, replay: Replay, stages: Stages) -> list[Effect]:
        effects = []
        base = None
        for trial in replay.trials:
            drift = self._try(replay, trial, stages)
            divergence = None
            if self._plan.scored and self._plan.scored[-1] in trial.nodes:
                size = len(replay.chunk.tokens)
                logits = stages.logits(size // 2, size - size // 2)  # As `evaluate` scores them.
                if replay.chunk.media:
                    logits = logits[:-1][is_scorable(replay.chunk.tokens[size // 2 :])]
                base = logits.copy() if base is None else base
                divergence = _divergence(base, logits) if len(base) else 0.0
            effects.append(Effect(drift, divergence))
        return effects

    def _try(self, replay: Replay, trial: Trial, stages: Stages) -> float | None:
        plan = self._plan
        place = replay.place
        cut = trial.nodes.stop if trial.cut is None else trial.cut
        steps = plan.steps(trial.nodes, self._setup.backends, self._tables, cut)
        self._substitute(steps, trial)
        carried = self._read(trial.source, place, trial.nodes.start)
        original = self._read(trial.original, place, replay.window.stop)
        watches = {node: self._watch(steps, node, trial, original) for node in trial.watched}
        forward = ForwardPass(steps, lambda *_: None, self._multiplier, carried)
        with self._hook.following(forward):
            stages.run(
                replay.chunk.tokens[None], stop=trial.nodes.stop + 1, media=[replay.chunk.media]
            )
        for node, watch in watches.items():
            with on_disk(trial.watched[node].parent):
                observations.write(trial.watched[node], place, replay.places, watch.record)
        if trial.target:
            with on_disk(trial.target.parent), trial.target.open("r+b") as file:
                file.seek(place * sum(self._sizes(cut).values()))
                file.writelines(carried[index].data for index in self._sizes(cut))
        if cut == replay.window.stop and cut - 1 in self.joins and cut - 1 in original:
            shape = len(replay.chunk.tokens), -1
            if plan.nodes[cut - 1].stage and (self._setup.own_nextn or self._setup.draft):
                shape = shape[0] - 1, -1  # A NextN layer starts at the second token.
            theirs = original[cut - 1].view("f4").reshape(shape)
            return _drift(theirs, carried[cut - 1].view("f4").reshape(shape))
        return None

    def _read(self, path: Path | None, place: int, cut: int) -> Carried:
        if path is None:
            return {}
        sizes = self._sizes(cut)
        with on_disk(path.parent), path.open("rb") as file:
            file.seek(place * sum(sizes.values()))
            return unpacked(file.read(sum(sizes.values())), sizes)

    def _substitute(self, steps: list[NodeAction], trial: Trial) -> None:
        """We multiply by a copy on the host. A device gets its values, in the weight's own type."""
        shapes = self._setup.shapes
        wanted = {}
        for index in trial.nodes:
            node = self._plan.nodes[index]
            steps[index].collect = None
            if not self._plan.live[index]:
                continue
            for name in node.weights & trial.copies.keys():
                copy = trial.copies[name]
                if node.role is Role.LOOKUP:
                    _also(steps, index, functools.partial(_look_up, copy, shapes[name]))
                elif node.use and node.use.replaceable:
                    steps[index].compute = False
                    steps[index].backend = None
                    _also(steps, index, functools.partial(self._multiply, copy, shapes[name]))
                elif node.use:
                    wanted[name] = copy
        if self._residence:
            for name in self._plan.weights(trial.nodes):
                if (other := wanted.get(name)) != self._on_device.get(name):
                    recoded = functools.partial(_recoded, other, shapes[name]) if other else None
                    self._residence.replace(name, recoded)
                    self._on_device.pop(name, None)
            self._on_device |= wanted

    def _multiply(self, copy: Copy, shape: tuple[int, ...], node: Tensor) -> None:
        data = _mapped(copy, shape)
        view = node.source(0)
        weight = Tensor.from_buffer_copy(view)
        row_bytes = view.storage().nb[1]
        weight.type = copy.type
        weight.data = data[view.view_offs // row_bytes :].ctypes.data
        weight.nb[1:] = [stride // row_bytes * data.shape[1] for stride in view.nb[1:]]
        # As exactly as the original is multiplied, so that only the weights make a difference.
        backend = "blas" if "blas" in self._setup.backends.values() else matmul.narrowest(F16)
        self._multiplier.multiply(backend, node, rows(node.source(1)), routing.route(node), weight)

    def _watch(
        self, steps: list[NodeAction], index: int, trial: Trial, original: Carried
    ) -> "_Watch":
        watch = _Watch(self._plan.summed[index].matrices)
        _also(steps, index, watch.inputs)
        found = self._landings.get(index)
        if found and found.join in trial.nodes and found.join in original:
            for gate in found.gates:
                _also(steps, gate, watch.gate)
            join = functools.partial(watch.join, found.factor, original[found.join])
            _also(steps, found.join, join)
        return watch


class _Watch:
    """Gathers one chunk's record of a site. Nothing in it is NaN or infinite."""

    def __init__(self, matrices: tuple[int, ...]) -> None:
        self._matrices = np.array([-1, *matrices], np.int32)
        self.record: dict[str, NDArray[Any]] = {}
        self._gates: Floats = np.ones(1, np.float32)

    def inputs(self, node: Tensor) -> None:
        x = rows(node.source(1))
        routes = routing.route(node)
        # Over all experts together, since one of them may get nothing but the long rows.
        factors = shortening(x)
        back = np.argsort(routes.outputs)
        matrix = np.repeat(self._matrices, np.diff(routes.bounds, prepend=0))[back]
        row = routes.inputs[back].astype(np.int32)
        x = x.copy()
        x[factors == 0] = 0
        self.record = {"x": x, "matrix": matrix, "row": row, "weight": factors[row]}

    def gate(self, node: Tensor) -> None:
        self._gates = self._gates * np.nan_to_num(elements(node.source(1))).ravel()

    @np.errstate(all="ignore")
    def join(self, factor: float, original: NDArray[np.uint8], node: Tensor) -> None:
        ours = rows(node)
        stream = original.view(np.float32).reshape(ours.shape)
        drift = stream - ours
        # The norms that follow make the error count in proportion to the stream's length.
        tokens = shortening(stream, 2)[:, None]
        weight = self.record["weight"]
        limits = shortening(drift * tokens)[:, None]
        drift *= limits
        drift[limits.ravel() == 0] = 0
        gates = np.broadcast_to(factor * self._gates, weight.shape).reshape(len(ours), -1)
        weight = weight.reshape(gates.shape) * tokens
        self.record |= {
            "weight": (weight * gates).ravel(),
            "share": (weight * observations.shares(gates)).ravel(),
            "drift": drift,
        }


def _also(steps: list[NodeAction], index: int, extra: Callable[[Tensor], None]) -> None:
    """In a copy of the step, which may lie outside the window."""
    steps[index] = replace(steps[index], extras=(*steps[index].extras, extra), visit=True)


def _mapped(copy: Copy, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    size = math.prod(shape[1:]), blocks.row_bytes(copy.type, shape[0])
    return np.memmap(copy.path, np.uint8, "r", copy.offset, size)


def _look_up(copy: Copy, shape: tuple[int, ...], node: Tensor) -> None:
    if node.source(0).shape == shape:
        ids = elements(node.source(1)).ravel()
        fill(node, blocks.Blocks(copy.type).decode(_mapped(copy, shape)[ids]))


def _recoded(copy: Copy, shape: tuple[int, ...], kind: int) -> NDArray[np.uint8]:
    data = _mapped(copy, shape)
    codec = blocks.Blocks(copy.type)
    step = -(-_SLICE // shape[0])
    recoded = np.empty((len(data), blocks.row_bytes(kind, shape[0])), np.uint8)
    even = np.ones(shape[0], np.float32)
    for first in range(0, len(data), step):
        some = slice(first, first + step)
        recoded[some] = blocks.encode(kind, codec.decode(data[some]), even)
    return recoded


@np.errstate(all="ignore")
def _drift(original: Floats, ours: Floats) -> float | None:
    if not np.isfinite(original).all():  # No copy is to blame, and the chunk will be left out.
        return None
    errors, lengths = (
        np.einsum("ij,ij->i", v, v, dtype=float) for v in (ours - original, original)
    )
    return float(np.mean(errors / np.maximum(lengths, 1e-30)))


@np.errstate(all="ignore")
def _divergence(base: Floats, logits: Floats) -> float:
    """With g for the gap between the logits, it is ln E[exp g] − E[g] under the base's chances.

    It is not finite if a logit is not, unless that token is masked in the base too.
    """
    total = 0.0
    step = -(-_SLICE // base.shape[1])
    for first in range(0, len(base), step):
        some = slice(first, first + step)
        chances = np.exp(base[some] - base[some].max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        gaps = logits[some] - base[some]
        gaps[np.isneginf(base[some]) & np.isneginf(logits[some])] = 0
        gaps -= np.einsum("ij,ij->i", chances, gaps)[:, None]
        chances *= np.expm1(np.minimum(gaps, 80)) - gaps
        total += np.log1p(chances.sum(axis=1, dtype=float)).sum()
    return float(total / len(base))

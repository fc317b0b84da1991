"""What runs in a worker process: it loads a model, and takes tasks through windows of it."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from imatrix.engine.abi import devices, paging, tensor
from imatrix.engine.abi.residence import Residence
from imatrix.engine.compute import tuning
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.graph import hook
from imatrix.engine.graph.plan import NodePlan
from imatrix.engine.graph.record import Recorder, Role
from imatrix.engine.inspector import Inspector
from imatrix.engine.model import placement, scoring
from imatrix.engine.model.footprint import Demand
from imatrix.engine.model.loading import Model
from imatrix.engine.model.speaker import Speaker
from imatrix.engine.model.stages import Stages
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.engine.placed import Traits
from imatrix.formats.model import EMBEDDINGS, OUTPUT
from imatrix.pipeline.lanes import Lanes, WindowLane
from imatrix.pipeline.messages import Graph, Outcome, Purpose, Replay, Replayed, Setup, Survey, Task
from imatrix.pipeline.sender import Sender
from imatrix.pipeline.stats import ChunkStats
from imatrix.pipeline.sums import Sums
from imatrix.pipeline.trials import Trials


class Worker(Inspector):
    """Holds one model at a time."""

    _residence: Residence | None
    _lanes: Lanes | None
    _speaker: Speaker | None
    _nextn: Model | None
    _stages: Stages
    _recorder: Recorder

    def __init__(self) -> None:
        super().__init__()
        self._hook = hook.Hook()
        self._open = contextlib.ExitStack()

    def survey(self, setup: Setup) -> Survey:
        """Learns what must be known before the weights are read, and opens the vocabulary."""
        self._open.close()  # A device's free memory decides the placement.
        demand = Demand(
            size=setup.size,
            nextn=setup.own_nextn,
            head=setup.logits or setup.head or bool(setup.draft),
            summing=setup.purpose is not Purpose.SCORE,
            # A run that always streams never batches.
            chunks=1 if setup.purpose is Purpose.REPLAY or setup.draft else setup.chunks,
        )
        placed = placement.resolve(setup.model, setup.engine, demand, setup.draft)
        planning = dataclasses.replace(placed.options, load_mode="none", check_tensors=False)
        self._load(dataclasses.replace(setup, engine=planning), 1, no_alloc=True)
        self._make_contexts()
        return Survey(
            build=self.build_name(),
            placement=placed,
            vocabulary=self._vocabulary.facts(),
            encoder=self._model.is_encoder(),
            predicts=self._model.is_causal(),
            has_logits=self._stages.has_logits,
            buffers=self._stages.buffer_bytes(),
        )

    def traits(self) -> Traits:
        """Of the model that was last surveyed or loaded."""
        return scoring.traits(self._model)

    def choose_matmul(
        self,
        samples: Sequence[tuple[Sequence[int], float]],
        matmul: str,
        repack: bool,
    ) -> tuple[dict[str, str], bool]:
        typical = [(tuning.Sample(*shape), share) for shape, share in samples]
        return tuning.choose(typical, matmul, repack)

    def load(self, setup: Setup, threads: int) -> Graph:
        """Loads the weights, and records what the graph does with them."""
        self._load(setup, threads, repack=setup.repack)
        if setup.reader and not setup.streaming:
            self._lanes = Lanes(self._model, setup, threads)
            return Graph(1, self.build_name(), setup.lanes)
        self._make_contexts()
        if setup.streaming and setup.offloading:
            [device] = [d for d in devices.available() if d.name in setup.engine.device]
            self._residence = Residence(device, setup.tensors.keys() - setup.on_host)
            self._walk(self._residence.notice, 1)
            self._hold(set())
        plans = {count: self._record(count) for count in sorted({self._stages.sequences, 1})[::-1]}
        self._planner = plans[1]
        recorder = self._recorder
        if setup.streaming:
            paging.release(recorder.maps)
        if setup.streaming and self._stages.has_logits and not self._nextn:
            self._same_until = self._stages.same_until = self._first_narrowed()
        # Loading maps the whole file, though little of the embeddings or the head is needed.
        idle = self._planner.idle() & recorder.mapped.keys()
        tables = {n: recorder.mapped[n] for n in idle if recorder.mapped[n][1] > 1 << 20}
        paging.release(tables.values())
        shared = tables, self._hook, Multiplier(threads)
        self._summing = Sums(setup, plans, *shared)
        self._replaying = Trials(setup, self._planner, *shared)
        if setup.reader:
            self._window_lane = WindowLane(setup, self._planner, *shared)
        if len(plans) > 1:
            self._summing.prove_batches(self._stages, self._vocabulary.facts()["size"])
        if setup.sent is not None:
            self._summing.divert(Sender(plans, setup.size, self._stages.step, bool(self._nextn)))
        outline = [(tensor.op_name(node.op), node.size) for node in recorder.nodes]
        reads: dict[str, list[int]] = {}
        for index, node in enumerate(recorder.nodes):
            if node.use or node.role is Role.LOOKUP:
                for name in node.weights:
                    reads.setdefault(name, []).append(index)
        lookups = (node for node in recorder.nodes if node.role is Role.LOOKUP)
        return Graph(
            owners=self._planner.owners,
            last_use=self._planner.last_use,
            nodes=len(recorder.nodes),
            digest=hashlib.sha256(repr(outline).encode()).hexdigest()[:32],
            build=self.build_name(),
            task_chunks=self._summing.task_chunks,
            sites=self._replaying.sites,
            joins=self._replaying.joins,
            reads=reads,
            logits=max(self._planner.scored, default=-1),
            tables=frozenset(name for node in lookups for name in node.weights),
        )

    def windows(self, costs: Mapping[str, int], room: int, start: int) -> list[tuple[range, int]]:
        """Each window from `start` on, with the bytes that a chunk carries out of it."""
        ends = set(self._replaying.joins) if self._setup.purpose is Purpose.REPLAY else ()
        windows = self._planner.windows(costs, room, start, ends)
        if self._setup.reader:
            return self._window_lane.windows(windows, self._stages)
        return [
            (window, sum(self._planner.carried_sizes(window.stop).values())) for window in windows
        ]

    def run(self, task: Task) -> Outcome:
        started = time.perf_counter()
        stats = ChunkStats()
        notes = []
        if self._lanes:
            carried = self._lanes.run(task.chunks)
        elif self._setup.reader:
            self._enter(task.window)
            carried = self._window_lane.run(task, self._stages)
        else:
            self._enter(task.window)
            started = time.perf_counter()
            stats, carried = self._summing.run(task, self._stages)
            notes = self._summing.notes
        if self._lanes or task.window.stop == len(self._planner.nodes):  # The chunks are finished.
            stats.matrix.chunk_count = len(carried)
            stats.taken = len(task.chunks)
            stats.digest = task.chunks[-1].digest
        seconds = (time.perf_counter() - started) / len(task.chunks)
        return Outcome(stats, carried, seconds, tensor.read_back.pop("bytes", 0), notes)

    def speak(self, request: Callable[[Speaker], Any]) -> Any:
        """The speaker takes the place of the loaded model's other contexts."""
        self._lanes = None
        if not self._speaker:
            self._model.free_contexts()
            self._speaker = Speaker(self._model, self._threads)
        return request(self._speaker)

    def replay(self, replay: Replay) -> Replayed:
        self._enter(replay.window)
        return self._replaying.run(replay, self._stages)

    def _load(self, setup: Setup, threads: int, **how: bool) -> None:
        self._open.close()
        self._setup = setup
        self._threads = threads
        self._window: range | None = None
        self._residence = None
        self._lanes = None
        self._speaker = None
        self._same_until = -1
        self._model = Model(setup.model, setup.engine, nextn=setup.own_nextn, **how)
        self._open.enter_context(self._model)
        self._nextn = self._model if setup.own_nextn else None
        if setup.draft:
            draft = Model(setup.draft, setup.engine, nextn=True, **how)
            self._nextn = self._open.enter_context(draft)
        self._vocabulary = Vocabulary(self._model.pointer)

    def _make_contexts(self) -> None:
        setup = self._setup
        self._stages = Stages(
            self._model,
            setup.size,
            self._threads,
            self._hook.fields,
            nextn=self._nextn,
            head=setup.logits or setup.head,
            scored=setup.purpose is Purpose.SCORE,
            first_scored=setup.reader.first if setup.reader else 0,
        )
        self._stages.same_until = self._same_until

    def _walk(
        self,
        record: Callable[[tensor.Tensor], None],
        chunks: int,
        between: Callable[[], None] = lambda: None,
    ) -> None:
        """Shows each node of a batch of so many chunks to `record`."""
        # The engine reads the experts' ids to decide what to send to a GPU, so they must be real.
        with self._hook.recording(record, compute=self._setup.offloading and not self._residence):
            self._stages.run(np.zeros((chunks, self._setup.size), np.int32), between)

    def _record(self, chunks: int) -> NodePlan:
        setup = self._setup
        main = self._stages.main
        recorder = self._recorder = Recorder(setup.shapes)
        self._walk(recorder.record, chunks, recorder.next_stage)

        def wanted(name: str, stage: int) -> bool:
            if setup.sent is not None and name not in setup.sent:
                return False
            if name in (OUTPUT, *EMBEDDINGS):
                return setup.head and stage == main
            return setup.purpose is not Purpose.SCORE

        return NodePlan(recorder.nodes, wanted, main if setup.logits else None)

    def _first_narrowed(self) -> int:
        """The first node that is smaller with one token's logits. -1 if that is another graph."""
        found: list[tuple[int, int]] = []
        self._stages.same_until = 0
        with self._hook.recording(lambda n: found.append((n.op, n.storage().nbytes)), False):
            self._stages.run(np.zeros((1, self._setup.size), np.int32), stop=0)
        nodes = self._planner.nodes
        if [op for op, _ in found] != [node.op for node in nodes]:
            return -1
        changed = (i for i, node in enumerate(nodes) if node.size not in (0, found[i][1]))
        return next(changed, -1)

    def _enter(self, window: range) -> None:
        if not self._setup.streaming or window == self._window:
            return
        self._window = window
        weights = self._planner.weights(window)
        mapped = self._recorder.mapped
        paging.release(self._recorder.maps)
        paging.prefetch(mapped[name] for name in weights & mapped.keys())
        if self._residence:
            self._summing.free_totals()
            self._replaying.stand_ins.close()
            self._hold(weights)

    def _hold(self, weights: set[str]) -> None:
        assert self._residence
        for model in filter(None, (self._model, self._nextn)):
            model.free_contexts()
        self._residence.hold(weights)
        self._make_contexts()

"""What runs in a worker process: it loads a model, and takes tasks through windows of it."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import devices, library, paging, tensor
from imatrix.engine.abi.residence import Residence
from imatrix.engine.compute import tuning
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.graph import hook
from imatrix.engine.graph.plan import Planner
from imatrix.engine.graph.record import Recorder, Role
from imatrix.engine.model import placement
from imatrix.engine.model.footprint import Demand
from imatrix.engine.model.loading import Model
from imatrix.engine.model.stages import Stages
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.pipeline.messages import Effect, Graph, Outcome, Replay, Setup, Survey, Task
from imatrix.pipeline.sums import Summing
from imatrix.pipeline.trials import Replaying


class Worker:
    def __init__(self) -> None:
        library.start()
        self._hook = hook.Hook()
        self._open = contextlib.ExitStack()
        self._window: range | None = None
        self._residence: Residence | None = None
        self._same_until = -1

    def survey(self, setup: Setup) -> Survey:
        """Learns what must be known before the weights are read, and opens the vocabulary."""
        head = setup.ppl or setup.process_output or bool(setup.draft)
        # A run that always streams never batches.
        chunks = 1 if setup.replays or setup.draft else setup.chunks
        demand = Demand(setup.size, setup.own_nextn, head, summing=True, chunks=chunks)
        placed = placement.resolve(setup.model, setup.engine, demand)
        planning = dataclasses.replace(placed.options, load_mode="none", check_tensors=False)
        self._load(dataclasses.replace(setup, engine=planning), 1, no_alloc=True)
        return Survey(
            placement=placed,
            vocabulary=self._vocabulary.facts(),
            encoder=self._model.is_encoder(),
            predicts=self._model.is_causal(),
            has_logits=self._stages.has_logits,
            buffers=self._stages.buffer_bytes(),
        )

    def tokenize(self, text: str, parse_special: bool) -> NDArray[np.int32]:
        return self._vocabulary.tokenize(text, parse_special)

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
        if setup.streaming and setup.offloading:
            [device] = [d for d in devices.available() if d.name in setup.engine.device]
            self._residence = Residence(device, setup.shapes)
            self._walk(self._residence.notice, 1)
            self._hold(set())
        plans = {count: self._record(count) for count in sorted({self._stages.sequences, 1})[::-1]}
        self._planner, recorder = plans[1], self._recorder
        if setup.streaming:
            paging.release(recorder.maps)
        if setup.streaming and self._stages.has_logits and not self._nextn:
            self._same_until = self._stages.same_until = self._first_narrowed()
        # Loading maps the whole file, though little of the embeddings or the head is needed.
        idle = self._planner.idle() & recorder.mapped.keys()
        tables = {n: recorder.mapped[n] for n in idle if recorder.mapped[n][1] > 1 << 20}
        paging.release(tables.values())
        shared = tables, self._hook, Multiplier(threads)
        self._summing = Summing(setup, plans, *shared)
        self._replaying = Replaying(setup, self._planner, *shared, self._residence)
        self._summing.prove_batches(self._stages, self._vocabulary.facts()["size"])
        outline = [(tensor.op_name(node.op), node.size) for node in recorder.nodes]
        reads: dict[str, list[int]] = {}
        for index, node in enumerate(recorder.nodes):
            for name in node.weights if node.use or node.role is Role.LOOKUP else ():
                reads.setdefault(name, []).append(index)
        return Graph(
            owners=self._planner.owners,
            last_use=self._planner.last_use,
            nodes=len(recorder.nodes),
            digest=hashlib.sha256(repr(outline).encode()).hexdigest()[:32],
            build=library.build_name(),
            task_chunks=self._summing.task_chunks,
            sites=self._replaying.sites,
            joins=self._replaying.joins,
            reads=reads,
            tables={name for n in recorder.nodes if n.role is Role.LOOKUP for name in n.weights},
        )

    def windows(self, costs: Mapping[str, int], room: int, start: int) -> list[tuple[range, int]]:
        """Each window from `start` on, with the bytes that a chunk carries out of it."""
        ends = set(self._replaying.joins) if self._setup.replays else ()
        windows = self._planner.windows(costs, room, start, ends)
        return [
            (window, sum(self._planner.carried_sizes(window.stop).values())) for window in windows
        ]

    def run(self, task: Task) -> Outcome:
        self._enter(task.window)
        started = time.perf_counter()
        stats, carried = self._summing.run(task, self._stages)
        if task.window.stop == len(self._planner.nodes):  # Only now are the chunks finished.
            stats.matrix.chunk_count = len(carried)
            stats.taken, stats.digest = len(task.chunks), task.chunks[-1].digest
        seconds = (time.perf_counter() - started) / len(task.chunks)
        return Outcome(
            stats, carried, seconds, tensor.read_back.pop("bytes", 0), self._summing.notes
        )

    def replay(self, replay: Replay) -> list[Effect]:
        self._enter(replay.window)
        return self._replaying.run(replay, self._stages)

    def _load(self, setup: Setup, threads: int, **how: bool) -> None:
        self._open.close()
        self._setup, self._threads = setup, threads
        self._model = Model(setup.model, setup.engine, nextn=setup.own_nextn, **how)
        self._open.enter_context(self._model)
        self._nextn = self._model if setup.own_nextn else None
        if setup.draft:
            draft = Model(setup.draft, setup.engine, nextn=True, **how)
            self._nextn = self._open.enter_context(draft)
        self._vocabulary = Vocabulary(self._model.pointer)
        self._make_contexts()

    def _make_contexts(self) -> None:
        setup, callback = self._setup, self._hook.callback
        head = setup.ppl or setup.process_output
        self._stages = Stages(self._model, self._nextn, setup.size, self._threads, head, callback)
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

    def _record(self, chunks: int) -> Planner:
        setup, main = self._setup, self._stages.main
        recorder = self._recorder = Recorder(setup.shapes)
        self._walk(recorder.record, chunks, recorder.next_stage)

        def wanted(name: str, stage: int) -> bool:
            return name not in setup.heads or (setup.process_output and stage == main)

        return Planner(recorder.nodes, wanted, main if setup.ppl else None)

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
        self._window, weights = window, self._planner.weights(window)
        mapped = self._recorder.mapped
        paging.release(self._recorder.maps)
        paging.prefetch(mapped[name] for name in weights & mapped.keys())
        if self._residence:
            self._summing.free_totals()
            self._replaying.forget_device()
            self._hold(weights)

    def _hold(self, weights: set[str]) -> None:
        assert self._residence
        for model in filter(None, (self._model, self._nextn)):
            model.free_contexts()
        self._residence.hold(weights)
        self._make_contexts()

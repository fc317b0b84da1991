"""What runs in a worker process: these chunks, through this window of the model, to sums."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from imatrix.calibration.accumulators import Accumulator
from imatrix.calibration.stats import Chunk, ChunkStats
from imatrix.calibration.tasks import Graph, Outcome, Setup, Survey, Task
from imatrix.engine.abi import library, paging, tensor
from imatrix.engine.compute import tuning
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.graph import hook
from imatrix.engine.graph.plan import Planner
from imatrix.engine.graph.record import Recorder
from imatrix.engine.model import placement, stages
from imatrix.engine.model.loading import Model
from imatrix.engine.model.vocabulary import Vocabulary


class Worker:
    def __init__(self) -> None:
        library.start()
        self._hook = hook.Hook()
        self._open = contextlib.ExitStack()
        self._window: range | None = None

    def survey(self, setup: Setup) -> Survey:
        """Learns what must be known before the weights are read, and opens the vocabulary."""
        placed = placement.resolve(setup.model, setup.engine, setup.size, nextn=setup.own_nextn)
        planning = dataclasses.replace(placed.options, load_mode="none", check_tensors=False)
        model = self._load(dataclasses.replace(setup, engine=planning), 1, no_alloc=True)
        return Survey(
            engine=placed.options,
            offloading=placed.offloading,
            notes=placed.notes,
            vocabulary=self._vocabulary.facts(),
            encoder=model.is_encoder(),
            predicts=model.is_causal(),
            has_logits=self._stages.has_logits,
            buffers=self._stages.buffer_bytes(),
        )

    def tokenize(self, text: str, parse_special: bool) -> NDArray[np.int32]:
        return self._vocabulary.tokenize(text, parse_special)

    def choose_matmul(
        self, samples: Sequence[tuple[Sequence[int], float]], matmul: str, repack: bool
    ) -> tuple[dict[str, str], bool]:
        return tuning.choose(
            [(tuning.Sample(*shape), share) for shape, share in samples], matmul, repack
        )

    def load(self, setup: Setup, threads: int) -> Graph:
        """Loads the weights, and records what the graph does with them."""
        self._setup, self._multiplier = setup, Multiplier(threads)
        self._load(setup, threads, repack=setup.repack)
        recorder = self._recorder = Recorder(setup.shapes)
        # The engine reads the experts' ids to decide what to send to a GPU, so they must be real.
        with self._hook.recording(recorder, compute=setup.offloading):
            self._stages.run(np.zeros(setup.size, np.int32), recorder.next_stage)
        if setup.streaming:
            paging.release(recorder.maps)
        main = self._stages.main

        def wanted(name: str, stage: int) -> bool:
            return name not in setup.heads or (setup.process_output and stage == main)

        self._planner = Planner(recorder.nodes, wanted, main if setup.ppl else None)
        # Loading maps the whole file, though little of the embeddings or the head is needed.
        idle = self._planner.idle() & recorder.mapped.keys()
        self._tables = {n: recorder.mapped[n] for n in idle if recorder.mapped[n][1] > 1 << 20}
        paging.release(self._tables.values())
        outline = [(tensor.op_name(node.op), node.size) for node in recorder.nodes]
        return Graph(
            owners=self._planner.owners,
            last_use=self._planner.last_use,
            nodes=len(recorder.nodes),
            digest=hashlib.sha256(repr(outline).encode()).hexdigest()[:32],
            build=library.build_name(),
        )

    def windows(self, costs: Mapping[str, int], room: int, start: int) -> list[tuple[range, int]]:
        """Each window from `start` on, with the bytes that a chunk carries out of it."""
        windows = self._planner.windows(costs, room, start)
        return [(window, sum(self._carried(window.stop).values())) for window in windows]

    def run(self, task: Task) -> Outcome:
        self._enter(task.window)
        started = time.perf_counter()
        left_out: dict[int, str] = {}
        while True:
            # A chunk is added as it runs, so a bad one spoils the sums: they start again.
            sums = self._setup.accumulator(self._planner.uses(task.window), self._setup.shapes)
            scores, carried = ChunkStats(), {}
            for chunk in (chunk for chunk in task.chunks if chunk.number not in left_out):
                carried[chunk.position] = self._follow(chunk, task, sums)
                if culprit := sums.end_chunk(chunk.position):
                    left_out[chunk.number] = culprit
                    break
                if self._planner.scored and self._planner.scored[-1] in task.window:
                    self._score(chunk.tokens, scores)
            else:
                break
        stats = sums.stats()
        stats.loss, stats.scored, stats.left_out = scores.loss, scores.scored, left_out
        if task.window.stop == len(self._planner.nodes):  # Only now are the chunks finished.
            stats.matrix.chunk_count = len(carried)
            stats.taken, stats.digest = len(task.chunks), task.chunks[-1].digest
        return Outcome(stats, carried, (time.perf_counter() - started) / len(task.chunks))

    def _load(self, setup: Setup, threads: int, **how: bool) -> Model:
        self._open.close()
        model = Model(setup.model, setup.engine, nextn=setup.own_nextn, **how)
        self._open.enter_context(model)
        nextn = model if setup.own_nextn else None
        if setup.draft:
            nextn = self._open.enter_context(Model(setup.draft, setup.engine, nextn=True, **how))
        self._vocabulary = Vocabulary(model.pointer)
        head = setup.ppl or setup.process_output
        self._stages = stages.Stages(model, nextn, setup.size, threads, head, self._hook.callback)
        return model

    def _enter(self, window: range) -> None:
        if window == self._window:
            return
        self._window = window
        self._steps = self._planner.steps(window, self._setup.backends, self._tables)
        if self._setup.streaming:
            mapped = self._recorder.mapped
            paging.release(self._recorder.maps)
            paging.prefetch(mapped[name] for name in self._planner.weights(window) & mapped.keys())

    def _carried(self, cut: int) -> dict[int, int]:
        return {index: self._planner.nodes[index].size for index in self._planner.carried(cut)}

    def _follow(self, chunk: Chunk, task: Task, sums: Accumulator) -> bytes:
        arriving = self._carried(task.window.start)
        carried = dict(
            zip(arriving, _parts(task.carried.get(chunk.position, b""), arriving), strict=True)
        )
        with self._hook.following(
            hook.ForwardPass(self._steps, sums.add, self._multiplier, carried)
        ):
            self._stages.run(chunk.tokens)
        return b"".join(carried[index].data for index in self._carried(task.window.stop))

    def _score(self, tokens: NDArray[np.int32], stats: ChunkStats) -> None:
        # The second half only, as in llama.cpp: there each token has some context.
        for index in range(len(tokens) // 2, len(tokens) - 1):
            logits = self._stages.logits(index)
            shifted = logits - logits.max()
            stats.loss += float(
                np.log(np.exp(shifted).sum(dtype=float)) - shifted[tokens[index + 1]]
            )
            stats.scored += 1


def _parts(data: bytes, sizes: Mapping[int, int]) -> Iterator[NDArray[np.uint8]]:
    offset = 0
    for size in sizes.values():
        yield np.frombuffer(data, np.uint8, size, offset)
        offset += size

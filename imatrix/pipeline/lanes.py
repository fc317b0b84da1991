"""In a worker: takes chunks through a model that is scored, and hands their outputs to a reader."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.compute import mirror
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.compute.softmax import softmax
from imatrix.engine.graph.hook import ForwardPass, Hook
from imatrix.engine.graph.plan import NodePlan
from imatrix.engine.model.loading import Model
from imatrix.engine.model.scoring import Predictor
from imatrix.engine.model.stages import Stages
from imatrix.ggml_types import F16, F32
from imatrix.pipeline.messages import Reader, Setup, Task
from imatrix.pipeline.stats import Chunk
from imatrix.pipeline.sums import unpacked
from imatrix.workers.machine import Machine

_LEAST_ROWS = 8  # For a thread. Fewer do not repay starting it.


class Lanes:
    """Score chunks side by side, each in a context of its own.

    Unlike workers, they share the weights that the engine has repacked.
    """

    def __init__(self, model: Model, setup: Setup, threads: int) -> None:
        assert setup.reader
        self._reader = setup.reader
        backends = {} if setup.offloading else setup.backends
        mirrored = setup.mirrored and not setup.offloading and set(backends.values()) <= {"ggml"}
        originals = _originals(setup) if mirrored else None
        first = setup.reader.first
        self._predictors = [
            Predictor(model, setup.size, first, threads, backends, setup.shapes, originals)
            for _ in range(setup.lanes)
        ]
        self._threads = threads
        self._pool = ThreadPoolExecutor(setup.lanes)

    def run(self, chunks: Sequence[Chunk]) -> dict[int, bytes]:
        """The records by position, for as many chunks as there are lanes, or fewer."""

        def lane(place: int) -> tuple[int, bytes]:
            chunk = chunks[place]
            predictor = self._predictors[place]
            threads = max(1, (self._threads + place) // len(chunks))
            record = _Record(self._reader, chunk, predictor.multiplier(threads))
            predictor.run(chunk.tokens, threads, record.add, chunk.media)
            return chunk.position, bytes(record.data)

        return dict(self._pool.map(lane, range(len(chunks))))


class WindowLane:
    """Scores a model that is streamed, and so computes each chunk as one batch.

    The graph's last nodes work only on the tokens whose logits are asked for. A window with such
    nodes runs once for each of the stages' `output_steps`, and carries out what each has left.
    """

    def __init__(
        self,
        setup: Setup,
        plan: NodePlan,
        tables: Mapping[str, tuple[int, int]],
        hook: Hook,
        multiplier: Multiplier,
    ) -> None:
        assert setup.reader
        self._reader = setup.reader
        self._backends = setup.backends
        self._plan = plan
        self._tables = tables
        self._hook = hook
        self._multiplier = multiplier

    def windows(self, planned: Iterable[range], stages: Stages) -> list[tuple[range, int]]:
        """With the bytes that a chunk carries out. No node that can run once is repeated."""
        found = []
        for window in planned:
            cuts = {window.start, window.stop}
            if len(stages.output_steps) > 1 and stages.same_until in window:
                cuts.add(stages.same_until)
            for start, stop in itertools.pairwise(sorted(cuts)):
                carried = sum(self._plan.carried_sizes(stop).values())
                found.append((range(start, stop), carried * len(_runs(stages, stop))))
        return found

    def run(self, task: Task, stages: Stages) -> dict[int, bytes]:
        """What each chunk carries on, or after the last window its record."""
        return {
            chunk.position: self._run(chunk, task.window, task.carried, stages)
            for chunk in task.chunks
        }

    def _run(
        self, chunk: Chunk, window: range, carried: Mapping[int, bytes], stages: Stages
    ) -> bytes:
        plan = self._plan
        steps = plan.steps(window, self._backends, self._tables)
        sizes = plan.carried_sizes(window.start)
        length = sum(sizes.values())
        arriving = carried.get(chunk.position, b"")
        is_shared = len(_runs(stages, window.start)) == 1
        record = _Record(self._reader, chunk, self._multiplier)
        done = self._reader.first
        for number, outputs in enumerate(_runs(stages, window.stop)):
            own = arriving if is_shared else arriving[number * length : (number + 1) * length]
            forward = ForwardPass(steps, lambda *_: None, self._multiplier, unpacked(own, sizes))
            stages.outputs = outputs
            with self._hook.following(forward):
                stages.run(chunk.tokens[None], stop=window.stop, media=[chunk.media])
            if window.stop < len(plan.nodes):
                for index in plan.carried(window.stop):
                    record.data += forward.carried[index].data
            elif stages.has_logits:
                stop = min(outputs.stop, len(chunk.tokens) - 1)
                if done < stop:
                    record.add(stages.logits(done, stop - done))
                done = stop
            else:
                record.add(stages.embedding())
        return bytes(record.data)


def _runs(stages: Stages, stop: int) -> Sequence[range]:
    """The outputs of each run of a window that ends before this node."""
    return stages.output_steps if stop > stages.same_until else stages.output_steps[:1]


class _Record:
    """What a reader makes of one chunk. Its rows are shared among the multiplier's threads."""

    def __init__(self, reader: Reader, chunk: Chunk, multiplier: Multiplier) -> None:
        self.data = bytearray()
        self._reader = reader
        self._chunk = chunk
        self._multiplier = multiplier
        self._rows = 0

    def add(self, output: NDArray[np.float32]) -> None:
        """`output` is an embedding, or has a row of logits for each of the next scored tokens."""
        if output.ndim == 1:
            self.data += self._reader(self._chunk, output, 0)
            return
        share = max(_LEAST_ROWS, -(-len(output) // self._multiplier.threads))

        def read(start: int) -> bytes:
            some = softmax(output[start : start + share])
            return self._reader(self._chunk, some, self._rows + start)

        self.data += b"".join(self._multiplier.map(read, range(0, len(output), share)))
        self._rows += len(output)


def _originals(setup: Setup) -> mirror.Originals | None:
    """None if there is nothing to mirror, and empty if memory cannot hold the weights twice."""
    tensors = setup.tensors.values()
    if not any(mirror.ways(t.type) for t in tensors if t.type not in (F32, F16)):
        return None
    if 2 * sum(tensor.nbytes for tensor in tensors) > Machine.here().memory:
        return {}
    files = {path: np.memmap(path, np.uint8, "r") for path in {tensor.path for tensor in tensors}}
    return {t.name: files[t.path][t.offset : t.offset + t.nbytes] for t in tensors}

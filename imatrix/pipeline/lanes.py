"""In a worker: scores chunks side by side, each in a context of its own, with one model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.compute import mirror
from imatrix.engine.compute.softmax import softmax
from imatrix.engine.model.loading import Model
from imatrix.engine.model.scoring import Predictor
from imatrix.ggml_types import F16, F32
from imatrix.pipeline.messages import Reader, Setup
from imatrix.pipeline.stats import Chunk
from imatrix.workers.machine import Machine


class Lanes:
    """Unlike workers, they share the weights that the engine has repacked."""

    def __init__(self, model: Model, setup: Setup, threads: int) -> None:
        backends = {} if setup.offloading else setup.backends
        mirrored = setup.mirrored and not setup.offloading and set(backends.values()) <= {"ggml"}
        originals = _originals(setup) if mirrored else None
        self._predictors = [
            Predictor(model, setup.size, threads, backends, setup.shapes, originals)
            for _ in range(setup.lanes)
        ]
        self._threads = threads
        self._pool = ThreadPoolExecutor(setup.lanes)

    def run(self, chunks: Sequence[Chunk], reader: Reader) -> dict[int, bytes]:
        """The records by position, for as many chunks as there are lanes, or fewer."""

        def lane(place: int) -> tuple[int, bytes]:
            chunk = chunks[place]
            threads = max(1, (self._threads + place) // len(chunks))
            output = self._predictors[place].run(chunk.tokens, threads, chunk.media)
            return chunk.position, read(reader, chunk, output)

        return dict(self._pool.map(lane, range(len(chunks))))


def read(reader: Reader, chunk: Chunk, output: NDArray[np.float32]) -> bytes:
    """`output` is an embedding, or has a row of logits for each token that is scored."""
    return reader(chunk, output if output.ndim == 1 else softmax(output))


def _originals(setup: Setup) -> mirror.Originals | None:
    """None if there is nothing to mirror, and empty if memory cannot hold the weights twice."""
    tensors = setup.tensors.values()
    if not any(mirror.ways(t.type) for t in tensors if t.type not in (F32, F16)):
        return None
    if 2 * sum(tensor.nbytes for tensor in tensors) > Machine.here().memory:
        return {}
    files = {path: np.memmap(path, np.uint8, "r") for path in {tensor.path for tensor in tensors}}
    return {t.name: files[t.path][t.offset : t.offset + t.nbytes] for t in tensors}

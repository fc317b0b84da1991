"""The worker's side of an evaluation: logits are too large to send to the caller."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import library
from imatrix.engine.compute import mirror, tuning
from imatrix.engine.compute.softmax import softmax
from imatrix.engine.model import placement, scoring
from imatrix.engine.model.footprint import Demand
from imatrix.engine.model.loading import Model
from imatrix.engine.model.scoring import Predictor
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.errors import ModelError
from imatrix.ggml_types import F16, F32
from imatrix.options.engine import EngineOptions
from imatrix.stages.evaluate import bases, divergence
from imatrix.stages.evaluate.bases import Base, PerplexityBase, SavedBase
from imatrix.stages.evaluate.divergence import Tokens
from imatrix.stages.evaluate.scorer import Job, Kind, Loaded
from imatrix.workers.machine import Machine

Output = NDArray[np.float32]


class Worker:
    """Holds one model at a time."""

    def __init__(self) -> None:
        library.start()
        self._model: Model | None = None
        self._predictors: list[Predictor] = []

    def build(self) -> str:
        return library.build_name()

    def open(self, path: Path, options: EngineOptions) -> Kind:
        """Changes to this model's vocabulary alone."""
        self._close()
        self._model = Model(path, options, vocab_only=True)
        return _kind(self._model)

    def vocabulary(self) -> dict[str, Any]:
        assert self._model
        self._vocabulary = Vocabulary(self._model.pointer)
        return self._vocabulary.facts()

    def tokenize(self, text: str, parse_special: bool) -> Tokens:
        return self._vocabulary.tokenize(text, parse_special)

    def choose_matmul(
        self, samples: Sequence[tuple[Sequence[int], float]], matmul: str
    ) -> Mapping[str, str]:
        typical = [(tuning.Sample(*shape), share) for shape, share in samples]
        return tuning.choose(typical, matmul, False)[0]

    def load(self, job: Job) -> Loaded:
        self._close()
        placed = placement.resolve(job.path, job.options, Demand(job.size, head=not job.embeds))
        # A GPU has room for one context, and NUMA pins every context's threads to the same cores.
        lanes = 1 if placed.offloading or placed.options.numa else job.lanes
        backends = {} if placed.offloading else job.backends
        # Repacked, as it will be wherever the model is used. Our kernels need the file's layout.
        self._model = model = Model(job.path, placed.options, repack=not backends)
        shapes = {name: tensor.shape for name, tensor in job.tensors.items()}
        mirrored = job.mirrored and not placed.offloading and set(backends.values()) <= {"ggml"}
        originals = _originals(job) if mirrored else None
        self._predictors = [
            Predictor(model, job.size, job.threads, backends, shapes, originals)
            for _ in range(lanes)
        ]
        self._job, self._pool = job, ThreadPoolExecutor(lanes)
        return Loaded(_kind(model), lanes, placed.notes)

    def record(self, chunks: Sequence[Tokens], width: int) -> list[bytes]:
        """The records of a saved base, for as many chunks as there are lanes, or fewer."""

        def one(place: int, output: Output) -> bytes:
            if self._job.embeds:
                self._require_finite(output)
                return output.astype("<f4").tobytes()
            base = softmax(output)
            self._require_finite(base.log_totals)
            return divergence.sketch(base, bases.targets(chunks[place]), width).tobytes()

        return self._each(chunks, one)

    def read_base(self, path: Path, ours: bool) -> None:
        self._base: Base = SavedBase.open(path) if ours else PerplexityBase(path)

    def compare(self, indices: Sequence[int]) -> list[bytes]:
        """The loaded model's values, as `figures` takes them, for some of the base's chunks."""
        assert self._model
        chunks = self._base.passages.tokens[list(indices)]
        if not self._job.embeds and (bos := scoring.first_token(self._model)) is not None:
            chunks[:, 0] = bos  # llama-perplexity's files lack it.

        def one(place: int, output: Output) -> bytes:
            if self._job.embeds:
                return output.astype("<f4").tobytes()
            model = softmax(output)
            with np.errstate(all="ignore"):  # A broken model's NaN is reported by name.
                kld, tops = self._base.compare(indices[place], model)
                surprises = divergence.surprises(model, bases.targets(chunks[place]))
                return np.array([kld, surprises, tops == model.tops], "<f4").tobytes()

        return self._each(list(chunks), one)

    def _each(self, chunks: Sequence[Tokens], use: Callable[[int, Output], bytes]) -> list[bytes]:
        def lane(place: int) -> bytes:
            threads = (self._job.threads + place) // len(chunks)
            return use(place, self._predictors[place].run(chunks[place], threads))

        return list(self._pool.map(lane, range(len(chunks))))

    def _require_finite(self, values: NDArray[np.floating]) -> None:
        if not np.isfinite(values).all():
            raise ModelError(
                f"{self._job.path} predicts NaN or infinity, so it cannot be the base."
            )

    def _close(self) -> None:
        if self._model:
            self._model.close()
        self._model, self._predictors = None, []


def _kind(model: Model) -> Kind:
    embeds = scoring.pooling(model) is not None
    return Kind(scoring.vocabulary_digest(model), scoring.tokenizing(model), embeds)


def _originals(job: Job) -> mirror.Originals | None:
    """None if there is nothing to mirror, and empty if memory cannot hold the weights twice."""
    tensors = job.tensors.values()
    if not any(mirror.ways(t.type) for t in tensors if t.type not in (F32, F16)):
        return None
    if 2 * sum(tensor.nbytes for tensor in tensors) > Machine.here().memory:
        return {}
    files = {path: np.memmap(path, np.uint8, "r") for path in {tensor.path for tensor in tensors}}
    return {t.name: files[t.path][t.offset : t.offset + t.nbytes] for t in tensors}

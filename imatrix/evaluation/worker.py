"""The worker's side of an evaluation: logits are too large to send to the caller."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import library
from imatrix.engine.model import placement
from imatrix.engine.model.footprint import Demand
from imatrix.engine.model.loading import Model
from imatrix.engine.model.scoring import Predictor, vocabulary_digest
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.engine.placed import Placement
from imatrix.errors import ModelError, OutputError
from imatrix.evaluation import divergence
from imatrix.evaluation.divergence import Logits, Values
from imatrix.options.engine import EngineOptions

T = TypeVar("T")
Tokens = NDArray[np.int32]

_SLICE = 200_000  # Logits worked on at a time: their temporaries stay in a core's cache.


class Scorer:
    """Holds one model at a time, and the base's predictions for some chunks in a scratch file."""

    def __init__(self) -> None:
        library.start()

    def open(
        self, base: Path, options: EngineOptions, size: int, threads: int, scratch: Path
    ) -> dict[str, Any]:
        """Comes first. Gives the facts of the base's vocabulary."""
        self._base, self._options, self._size, self._threads = base, options, size, threads
        self._folder = scratch
        # A file without a name disappears however this process ends.
        self._scratch = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._words = Model(base, options, vocab_only=True)
        self._vocabulary = Vocabulary(self._words.pointer)
        self._digest = vocabulary_digest(self._words)
        self._pool = ThreadPoolExecutor(threads)
        self._placed: dict[Path, Placement] = {}
        self._model: Model | None = None
        self._predictors: list[Predictor] = []
        return self._vocabulary.facts()

    def tokenize(self, text: str, parse_special: bool) -> Tokens:
        return self._vocabulary.tokenize(text, parse_special)

    def shares_vocabulary(self, path: Path) -> bool:
        with Model(path, self._options, vocab_only=True) as model:
            return vocabulary_digest(model) == self._digest

    def load(self, path: Path, lanes: int) -> tuple[int, tuple[str, ...]]:
        """Changes to this model, and back to the first chunk.

        Returns how many chunks it takes at a time, up to `lanes`, and notes for the user.
        """
        self._predictors = []
        if self._model:
            self._model.close()
        notes: tuple[str, ...] = ()
        if path not in self._placed:
            self._placed[path] = placement.resolve(path, self._options, Demand(self._size))
            notes = self._placed[path].notes
        placed = self._placed[path]
        # A GPU has room for one context, and NUMA pins every context's threads to the same cores.
        lanes = 1 if placed.offloading or placed.options.numa else min(lanes, self._threads)
        # Repacked, as it will be wherever the model is used.
        self._model = Model(path, placed.options, repack=True)
        self._predictors = [Predictor(self._model, self._size, self._threads) for _ in range(lanes)]
        self._scratch.seek(0)
        return lanes, notes

    def record(self, chunks: Sequence[Tokens]) -> list[Values]:
        """Stores the loaded model's predictions for the next chunks. Scores it against itself."""
        return [self._record(*prediction) for prediction in self._predict(chunks)]

    def compare(self, chunks: Sequence[Tokens]) -> list[Values]:
        """`divergence.score` of the loaded model, on the next chunks that were recorded."""
        return [self._compare(*prediction) for prediction in self._predict(chunks)]

    def _predict(self, chunks: Sequence[Tokens]) -> list[tuple[Logits, Tokens]]:
        shares = [(self._threads + lane) // len(chunks) for lane in range(len(chunks))]
        return list(self._pool.map(Predictor.predict, self._predictors, chunks, shares))

    def _record(self, logits: Logits, targets: Tokens) -> Values:
        parts = self._sliced(lambda rows: divergence.pack(logits[rows], targets[rows]), logits)
        surprises = np.concatenate([surprise for _, surprise in parts])
        if not np.isfinite(surprises).all():
            raise ModelError(f"{self._base} predicts NaN or infinity, so it cannot be the base")
        try:
            for packed, _ in parts:
                self._scratch.write(packed.data)
            self._scratch.flush()
        except OSError as error:
            raise OutputError(
                f"cannot keep the base's predictions in {self._folder}: {error.strerror}; "
                "choose another folder with --scratch-dir"
            ) from None
        return np.stack([np.zeros_like(surprises), surprises, np.ones_like(surprises)])

    def _compare(self, logits: Logits, targets: Tokens) -> Values:
        base = np.frombuffer(self._scratch.read(2 * logits.size), np.uint16).reshape(logits.shape)
        parts = self._sliced(
            lambda rows: divergence.score(base[rows], logits[rows], targets[rows]), logits
        )
        return np.concatenate(parts, axis=1)

    def _sliced(self, work: Callable[[slice], T], logits: Logits) -> list[T]:
        step = max(1, _SLICE // logits.shape[1])

        def one(start: int) -> T:
            with np.errstate(invalid="ignore"):  # A broken model's NaN is reported by name.
                return work(slice(start, start + step))

        return list(self._pool.map(one, range(0, len(logits), step)))

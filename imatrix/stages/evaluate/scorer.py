"""Runs an evaluation's models, one after another, and keeps a record of each chunk."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.placed import Traits
from imatrix.errors import ModelError, TextError
from imatrix.formats.model import ModelHeader
from imatrix.ggml_types import BF16, F16, F32
from imatrix.media import Media
from imatrix.options.engine import EngineOptions
from imatrix.options.run import RunOptions
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.drivers import Stage, drive
from imatrix.pipeline.messages import Purpose, Reader, Survey
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import Chunk, numbered
from imatrix.progress import Progress
from imatrix.stages.evaluate import bases, divergence
from imatrix.stages.evaluate.bases import Base, PerplexityBase, SavedBase
from imatrix.stages.evaluate.records import Records
from imatrix.store.keys import Key
from imatrix.store.workdir import WorkDir
from imatrix.workers.launchers import Local

if TYPE_CHECKING:
    from imatrix.engine.compute.softmax import Softmax


@dataclass
class Sketching:
    """A `Reader` that makes the records of a saved base."""

    model: Path
    width: int

    def __call__(self, chunk: Chunk, output: "Softmax | NDArray[np.float32]") -> bytes:
        if not np.isfinite(output if isinstance(output, np.ndarray) else output.log_totals).all():
            raise ModelError(f"{self.model} predicts NaN or infinity, so it cannot be the base.")
        if isinstance(output, np.ndarray):
            return output.astype("<f4").tobytes()
        return divergence.sketch(output, bases.targets(chunk.tokens), self.width).tobytes()


@dataclass
class Comparing:
    """A `Reader` that gives a model's values as `figures` takes them, against a base's file."""

    path: Path
    is_ours: bool

    @functools.cached_property
    def _base(self) -> Base:
        return SavedBase.open(self.path) if self.is_ours else PerplexityBase(self.path)

    def __call__(self, chunk: Chunk, output: "Softmax | NDArray[np.float32]") -> bytes:
        if isinstance(output, np.ndarray):
            return output.astype("<f4").tobytes()
        with np.errstate(all="ignore"):  # A broken model's NaN is reported by name.
            kld, tops = self._base.compare(chunk.number, output)
            surprises = divergence.surprises(output, bases.targets(chunk.tokens))
            return np.array([kld, surprises, tops == output.tops], "<f4").tobytes()


class Scorer(Stage):
    """Its models take turns in one session, until one fails or is streamed."""

    def __init__(self, options: RunOptions) -> None:
        super().__init__(Progress(options.progress, "Evaluating"))
        #: Of llama.cpp, once a model has been opened.
        self.build = ""
        #: As `Text.media`.
        self.media: Mapping[bytes, Media] = {}
        self._options = options
        self._session: Session | None = None
        self._surveys: dict[tuple[EngineOptions, int], Survey] = {}

    def __enter__(self) -> Self:
        self._started()  # It starts while the headers are read.
        return self

    def __exit__(self, *exception: object) -> None:
        if self._session:
            self._session.close()
        self._session = None

    def model(self, header: ModelHeader, engine: EngineOptions, size: int | None) -> ModelSpec:
        return ModelSpec(
            header, replace(self._options, engine=engine, ctx_size=size), Purpose.SCORE
        )

    def open(self, model: ModelSpec) -> tuple[Session, Traits]:
        """The session then has its tokenizer."""
        with self._failing_alone() as session:
            session.open(model)
            self.build = session.survey.build
            # On the CPU, the survey holds for every quantization of the model.
            if not (session.survey.placement.offloading or session.survey.placement.windows):
                self._surveys[model.options.engine, model.size] = session.survey
            return session, session.traits()

    def backends(self, model: ModelSpec, matmul: str, alone: bool = False) -> Mapping[str, str]:
        """Who multiplies a base's weights. Empty if that is left to the engine.

        Our kernels round otherwise than the engine. An unquantized model's perplexity does not show
        that, but a fine quantization's divergence does, so only the first gets them unasked.
        """
        quantized = {tensor.type for tensor in model.tensors.values()} - {F32, F16, BF16}
        if matmul == "ggml" or (matmul == "auto" and (quantized or not alone)):
            return {}
        with self._running(model) as session:
            return session.choose_matmul(matmul)[0]

    def score(
        self,
        model: ModelSpec,
        backends: Mapping[str, str],
        reader: Reader,
        base: Base,
        indices: Sequence[int],
        records: Records,
        work: WorkDir,
        accept: Callable[[Traits], None] | None = None,
    ) -> None:
        """Appends to `records` for these of the base's chunks, if the loaded model is accepted."""
        self._records = records
        tokens = base.passages.tokens[list(indices)]
        media = [self.media.get(row[1:].tobytes()) for row in tokens]
        if any(row.min() < 0 and not its for row, its in zip(tokens, media, strict=True)):
            raise TextError(
                f"{base.path} was saved from a text with images or sound, which it does not "
                "hold; give that text and --mmproj again."
            )
        with self._running(model) as session:
            session.load_to_score(reader, backends, len(indices))
            if accept:
                accept(traits := session.traits())
                if traits.bos is not None and not traits.embeds:
                    tokens[:, 0] = traits.bos  # llama-perplexity's files lack it.
            chunks = numbered(zip(indices, tokens, strict=True))
            chunks = (chunk._replace(media=media[chunk.position]) for chunk in chunks)
            drive(session, Checkpoint(work, Key(""), resume=False), self, chunks)
        if session.setup.streaming:  # A device may still hold its last window.
            self.__exit__()

    def take_records(self, records: Iterable[bytes]) -> None:
        for record in records:
            self._records.append(record)

    def _started(self) -> Session:
        if not self._session:
            launcher = Local(self._options.launch, spinning=True)
            self._session = Session(replace(self._options, workers=1), launcher=launcher)
        return self._session

    @contextlib.contextmanager
    def _running(self, model: ModelSpec) -> Iterator[Session]:
        with self._failing_alone() as session:
            session.open(model, self._surveys.get((model.options.engine, model.size)))
            yield session

    @contextlib.contextmanager
    def _failing_alone(self) -> Iterator[Session]:
        try:
            yield self._started()
        except Exception:
            self.__exit__()
            raise

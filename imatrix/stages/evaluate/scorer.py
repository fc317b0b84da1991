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
from imatrix.stages.evaluate import divergence
from imatrix.stages.evaluate.bases import Base, PerplexityBase, SavedBase
from imatrix.stages.evaluate.records import Records
from imatrix.store.keys import Key
from imatrix.store.workdir import WorkDir
from imatrix.workers.launchers import Local

if TYPE_CHECKING:
    from imatrix.engine.compute.softmax import Softmax


class TooLargeToAnswer(ModelError):
    """A model that is streamed can be scored, but cannot write."""


@dataclass
class Sketching:
    """A `Reader` that writes the records of a saved base. They are too large to be sent back."""

    first: int
    model: Path
    width: int
    file: Records

    def __call__(self, chunk: Chunk, output: "Softmax | NDArray[np.float32]", row: int) -> bytes:
        if not np.isfinite(output if isinstance(output, np.ndarray) else output.log_totals).all():
            raise ModelError(f"{self.model} predicts NaN or infinity, so it cannot be the base.")
        if isinstance(output, np.ndarray):
            self.file.write_part(chunk.number, 0, output.astype("<f4").tobytes())
        else:
            targets = _targets(chunk, self.first + row, output)
            sketches = divergence.sketch(output, targets, self.width, row)
            self.file.write_part(chunk.number, row * sketches.itemsize, sketches.tobytes())
        return b""


@dataclass
class Comparing:
    """A `Reader` that gives a model's values at each token in turn, against a base's file."""

    first: int
    path: Path
    is_ours: bool

    @functools.cached_property
    def _base(self) -> Base:
        return SavedBase.open(self.path) if self.is_ours else PerplexityBase(self.path)

    def __call__(self, chunk: Chunk, output: "Softmax | NDArray[np.float32]", row: int) -> bytes:
        if isinstance(output, np.ndarray):
            return output.astype("<f4").tobytes()
        with np.errstate(all="ignore"):  # A broken model's NaN is reported by name.
            kld, tops = self._base.compare(chunk.number, row, output)
            surprises = divergence.surprises(output, _targets(chunk, self.first + row, output))
            return np.array([kld, surprises, tops == output.tops], "<f4").T.tobytes()


class _Idle:
    """The `Reader` of a model that is loaded only to answer."""

    first = 0

    def __call__(self, chunk: Chunk, output: object, row: int) -> bytes:
        return b""


def _targets(chunk: Chunk, start: int, output: "Softmax") -> divergence.Tokens:
    """The tokens that follow those from `start` on. A placeholder is never counted."""
    return chunk.tokens[start + 1 : start + 1 + len(output.logits)].clip(0)


class Scorer(Stage):
    """Its models take turns in one session, until one fails or is streamed."""

    def __init__(self, options: RunOptions) -> None:
        super().__init__(Progress(options.progress, "Evaluating"))
        #: Of llama.cpp, once a model has been opened.
        self.build = ""
        #: As `Text.media`.
        self.media: Mapping[bytes, Media] = {}
        #: Whether models will answer, for which each needs its own tokenizer and template.
        self.will_speak = False
        self._options = options
        self._loaded: ModelSpec | None = None
        self._session: Session | None = None
        self._surveys: dict[tuple[EngineOptions, int], Survey] = {}

    def __enter__(self) -> Self:
        self._started()  # It starts while the headers are read.
        return self

    def __exit__(self, *exception: object) -> None:
        if self._session:
            self._session.close()
        self._session = None
        self._loaded = None

    def model(self, header: ModelHeader, engine: EngineOptions, size: int | None) -> ModelSpec:
        return ModelSpec(
            header, replace(self._options, engine=engine, ctx_size=size), Purpose.SCORE
        )

    def open(self, model: ModelSpec) -> tuple[Session, Traits]:
        """The session then has its tokenizer."""
        with self._failing_alone() as session:
            self._loaded = None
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
        keep: Callable[[bytes], None],
        work: WorkDir,
        accept: Callable[[Traits], None] | None = None,
    ) -> None:
        """Calls `keep` with the record of each of these chunks, if the model is accepted."""
        self._keep = keep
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
        self._loaded = model
        if session.setup.streaming:  # A device may still hold its last window.
            self.__exit__()

    def take_records(self, records: Iterable[bytes]) -> None:
        for record in records:
            self._keep(record)

    @contextlib.contextmanager
    def speaking(self, model: ModelSpec) -> Iterator[Session]:
        """The session with this model loaded whole, as it may still be from being scored."""
        loaded = self._loaded
        if not loaded or (loaded.paths, loaded.options) != (model.paths, model.options):
            with self._running(model) as session:
                session.load_to_score(_Idle(), {}, 1)
        with self._failing_alone() as session:
            if session.setup.streaming:
                raise TooLargeToAnswer(
                    f"{model.paths[0]} does not fit in memory, so it would be read again for each "
                    "token of an answer; allow more memory, or give --generate 0."
                )
            yield session

    def _started(self) -> Session:
        if not self._session:
            launcher = Local(self._options.launch, spinning=True)
            self._session = Session(replace(self._options, workers=1), launcher=launcher)
        return self._session

    @contextlib.contextmanager
    def _running(self, model: ModelSpec) -> Iterator[Session]:
        with self._failing_alone() as session:
            self._loaded = None
            known = self._surveys.get((model.options.engine, model.size))
            session.open(model, None if self.will_speak else known)
            yield session

    @contextlib.contextmanager
    def _failing_alone(self) -> Iterator[Session]:
        try:
            yield self._started()
        except Exception:
            self.__exit__()
            raise

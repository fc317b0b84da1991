"""The caller's side of the worker that runs the models, and the messages between the two."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from imatrix.errors import doing
from imatrix.formats.header import TensorInfo
from imatrix.formats.model import ModelHeader
from imatrix.ggml_types import BF16, F16, F32
from imatrix.options.engine import EngineOptions
from imatrix.options.run import RunOptions
from imatrix.pipeline.model import ModelSpec
from imatrix.stages.evaluate.bases import Base, SavedBase
from imatrix.text.tokenizer import Tokenizer
from imatrix.workers.machine import Machine
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.stages.evaluate.worker import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")

_LANES = 2  # Chunks side by side: the fewer threads share a graph, the less they wait.


class Kind(NamedTuple):
    vocabulary: str
    tokenizing: str
    embeds: bool


class Job(NamedTuple):
    """A model, and how it is to be run."""

    path: Path
    options: EngineOptions
    size: int
    embeds: bool
    threads: int
    lanes: int
    backends: Mapping[str, str]
    tensors: Mapping[str, TensorInfo]
    mirrored: bool  # Whether the engine's own arithmetic may be done in its place.


class Loaded(NamedTuple):
    kind: Kind
    lanes: int
    notes: tuple[str, ...]


class Scorer:
    """Whatever fails in the worker ends it, and the next model gets a new one."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._remote: Remote[Worker] | None = None
        self._said: set[tuple[Path, str]] = set()
        self._reading: Base | None = None

    def __enter__(self) -> Self:
        self._worker()  # It starts while the headers are read.
        return self

    def __exit__(self, *_: object) -> None:
        if self._remote:
            self._remote.close()
        self._remote = self._reading = None

    def build(self) -> str:
        return self._call("starting", lambda it: it.build())

    def open(self, header: ModelHeader) -> Kind:
        """Loads a model's vocabulary alone."""
        self._path = path = header.paths[0]
        return self._call(f"opening {path}", lambda it: it.open(path, self._options.engine))

    def tokenizer(self) -> Tokenizer:
        """Of the model last opened."""
        facts = self._call(f"opening {self._path}", lambda it: it.vocabulary())
        worker = self._worker()
        return Tokenizer(lambda *words: worker.call(lambda it: it.tokenize(*words)), **facts)

    def backends(self, model: ModelSpec, matmul: str, alone: bool = False) -> Mapping[str, str]:
        """Who multiplies a base's weights. Empty if that is left to the engine.

        Our kernels round otherwise than the engine. An unquantized model's perplexity does not show
        that, but a fine quantization's divergence does, so only the first gets them unasked.
        """
        quantized = {tensor.type for tensor in model.tensors.values()} - {F32, F16, BF16}
        if matmul == "ggml" or (matmul == "auto" and (quantized or not alone)):
            return {}
        samples = model.samples()
        return self._call("timing products", lambda it: it.choose_matmul(samples, matmul))

    def load(
        self,
        header: ModelHeader,
        options: EngineOptions,
        backends: Mapping[str, str],
        size: int,
        embeds: bool,
        chunks: int,
    ) -> Kind:
        self._path = path = header.paths[0]
        threads = self._options.threads or Machine.here().cores
        mirrored = self._options.matmul != "ggml"
        lanes = min(_LANES, threads, chunks)
        job = Job(path, options, size, embeds, threads, lanes, backends, header.tensors, mirrored)
        kind, self._lanes, notes = self._call(f"loading {path}", lambda it: it.load(job))
        for note in notes:
            if (path, note) not in self._said:
                self._said.add((path, note))
                log.info("%s: %s", path.name, note)
        return kind

    def record(self, base: SavedBase) -> Iterator[bytes]:
        """The records that `base` lacks, from the loaded model."""
        chunks, width = list(base.passages.tokens[base.file.count :]), base.facts.width
        return self._in_lanes(chunks, lambda it, some: it.record(some, width))

    def compare(self, base: Base, indices: range) -> Iterator[bytes]:
        """The loaded model's values for these of the base's chunks."""
        if base is not self._reading:
            ours = isinstance(base, SavedBase)
            self._call(f"reading {base.path}", lambda it: it.read_base(base.path, ours))
            self._reading = base
        return self._in_lanes(indices, lambda it, some: it.compare(some))

    def _in_lanes(
        self, items: Sequence[Any], request: Callable[["Worker", Sequence[Any]], list[bytes]]
    ) -> Iterator[bytes]:
        def run(some: Sequence[Any]) -> list[bytes]:
            return self._call(f"running {self._path}", lambda it: request(it, some))

        for start in range(0, len(items), self._lanes):
            yield from run(items[start : start + self._lanes])

    def _worker(self) -> "Remote[Worker]":
        if not self._remote:
            self._remote = Remote("imatrix.stages.evaluate.worker:Worker", self._options.launch)
        return self._remote

    def _call(self, what: str, request: Callable[["Worker"], T]) -> T:
        try:
            with doing(what):
                return self._worker().call(request)
        except Exception:
            self.__exit__()
            raise

"""What the caller and its workers tell each other."""

import dataclasses
import enum
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.placed import Placement
from imatrix.formats.header import TensorInfo
from imatrix.options.engine import EngineOptions
from imatrix.pipeline.stats import Chunk, ChunkStats

if TYPE_CHECKING:
    from imatrix.engine.compute.softmax import Softmax


class Purpose(enum.Enum):
    SUM = enum.auto()  # The weights' inputs are summed.
    REPLAY = enum.auto()  # So they are, and a stage takes each window again in its own streams.
    SCORE = enum.auto()  # Nothing is summed, and a `Reader` gets each chunk's output.


class Reader(Protocol):
    """In a worker: makes a record of a chunk's predictions, or of its embedding."""

    first: int  # The token whose prediction is the first to be scored.

    def __call__(self, chunk: Chunk, output: "Softmax | NDArray[np.float32]", row: int) -> bytes:
        """The piece for the scored predictions from `row` on. Threads call it side by side."""


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that a worker needs to load. Equal for every worker of a run."""

    model: str
    draft: str | None
    own_nextn: bool
    tensors: Mapping[str, TensorInfo]
    size: int
    purpose: Purpose
    head: bool  # Whether the output head's input is summed.
    logits: bool
    engine: EngineOptions
    sums: str
    chunks: int | None  # At most, in the whole run.
    mirrored: bool  # Whether the engine's own arithmetic may be done in its place.
    sent: Collection[str] | None = None  # The weights whose rows go to the caller, unsummed.
    # The rest is settled after the survey.
    offloading: bool = False
    streaming: bool = False
    on_host: Collection[str] = ()  # The weights that stay there while a GPU gets windows.
    backends: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Who multiplies.
    repack: bool = False
    reader: Reader | None = None
    lanes: int = 1  # Chunks that are scored side by side, in one worker.

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the engine tells without reading the weights."""

    build: str
    placement: Placement
    vocabulary: dict[str, Any]
    encoder: bool
    predicts: bool
    has_logits: bool
    buffers: int  # Bytes of a context's caches and intermediate results.


class Site(NamedTuple):
    """A multiplication by a weight, which stands for all that share its input."""

    node: int
    weight: str
    join: int | None  # The node at which its result, changed only linearly, joins the residual.
    # For each chunk, in bytes: its inputs, what a quantized model lacks there, and all it carries.
    inputs: int
    lacking: int
    carried: int


class Graph(NamedTuple):
    """Of a model that is scored whole, nothing is recorded: it counts as one node."""

    nodes: int
    build: str  # Of llama.cpp.
    task_chunks: int | None  # What a task should hold, where that follows from the machine.
    digest: str = ""
    # For each weight that gets an entry, the one whose sums it shares.
    owners: Mapping[str, str] = {}
    last_use: Mapping[str, int] = {}  # For each of those, the last node that adds to its sums.
    sites: Sequence[Site] = ()
    joins: Sequence[int] = ()  # The nodes that add to the residual stream.
    # For each weight, the nodes that multiply by it or look it up.
    reads: Mapping[str, Sequence[int]] = {}
    tables: frozenset[str] = frozenset()  # The weights in which rows are looked up.
    logits: int = -1  # The node that gives them, if any does. A NextN layer comes after it.


@dataclasses.dataclass(frozen=True)
class Task:
    chunks: Sequence[Chunk]
    window: range  # Of the graph's nodes.
    carried: Mapping[int, bytes] = dataclasses.field(default_factory=dict)  # By position.


class Outcome(NamedTuple):
    """Of a task."""

    stats: ChunkStats
    carried: dict[int, bytes]  # What each good chunk takes to the next window, or its record.
    seconds: float  # For one chunk.
    device_bytes: int  # Read back since the worker's last outcome.
    notes: list[str]  # For the user.


class Copy(NamedTuple):
    """A weight in another type, somewhere in a file."""

    path: Path
    offset: int
    type: int


class Watch(NamedTuple):
    """A site's inputs are written to `path`, as observations.py has it."""

    path: Path
    original: Path | None = None  # Where the original model's were written, for the gap.


class Trial(NamedTuple):
    """A part of a window, run with copies in place of some weights.

    The files hold a record of one size for each chunk, and the workers use them directly.
    """

    nodes: range
    source: Path | None  # What the chunks carry to the first node.
    copies: Mapping[str, Copy] = {}
    target: Path | None = None  # For what they carry to `cut`.
    cut: int | None = None  # By default, the end.
    watched: Mapping[int, Watch] = {}  # By site.
    # What the original model carries out of the window, for the residual stream's drift.
    original: Path | None = None
    summed: bool = False  # Only the original model's is, which comes first in its replay.


class Replay(NamedTuple):
    """Some chunks' trials in a window."""

    chunks: Sequence[Chunk]
    first: int  # The place of the first one's records, among so many.
    places: int
    window: range
    trials: Sequence[Trial]


class Effect(NamedTuple):
    """Of a trial's copies, as means over a chunk's tokens. None where the trial does not tell."""

    drift: float | None = None  # The residual stream's squared error, relative to its length.
    divergence: float | None = None


class Replayed(NamedTuple):
    effects: list[list[Effect]]  # For each chunk, each trial's.
    stats: ChunkStats

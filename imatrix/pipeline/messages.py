"""What the caller and its workers tell each other."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from imatrix.engine.placed import Placement
from imatrix.options.engine import EngineOptions
from imatrix.pipeline.accumulators import Accumulator, Squares
from imatrix.pipeline.stats import Chunk, ChunkStats


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that a worker needs to load. Equal for every worker of a run."""

    model: str
    draft: str | None
    own_nextn: bool
    shapes: Mapping[str, tuple[int, ...]]
    heads: tuple[str, ...]
    size: int
    process_output: bool
    ppl: bool
    engine: EngineOptions
    accumulator: type[Accumulator] = Squares
    replays: bool = False  # Whether the consumer takes each window again, in trials of its own.
    sums: str = "auto"
    chunks: int | None = None  # At most, in the whole run.
    offloading: bool = False
    streaming: bool = False
    backends: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Who multiplies.
    repack: bool = False


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the engine tells without reading the weights."""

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
    nbytes: int  # About what watching it writes for each chunk.


@dataclasses.dataclass(frozen=True)
class Graph:
    owners: dict[str, str]  # For each weight that gets an entry, the one whose sums it shares.
    last_use: dict[str, int]  # For each of those, the last node that adds to its sums.
    nodes: int
    digest: str
    build: str  # Of llama.cpp.
    task_chunks: int | None  # What a task should hold, where that follows from the device.
    sites: list[Site]
    joins: list[int]  # The nodes that add to the residual stream.
    reads: dict[str, list[int]]  # For each weight, the nodes that multiply by it or look it up.
    tables: set[str]  # The weights in which rows are looked up.


@dataclasses.dataclass(frozen=True)
class Task:
    chunks: Sequence[Chunk]
    window: range  # Of the graph's nodes.
    carried: Mapping[int, bytes] = dataclasses.field(default_factory=dict)  # By position.


class Outcome(NamedTuple):
    """Of a task."""

    stats: ChunkStats
    carried: dict[int, bytes]  # What each good chunk takes to the next window.
    seconds: float  # For one chunk.
    device_bytes: int  # Read back since the worker's last outcome.
    notes: list[str]  # For the user.


class Copy(NamedTuple):
    """A weight in another type, somewhere in a file."""

    path: Path
    offset: int
    type: int


class Trial(NamedTuple):
    """A part of a window, run with copies in place of some weights. It sums nothing.

    The files hold a record of one size for each chunk, and the workers use them directly.
    """

    nodes: range
    source: Path | None  # What the chunks carry to the first node.
    copies: Mapping[str, Copy] = {}
    target: Path | None = None  # For what they carry to `cut`.
    cut: int | None = None  # By default, the end.
    watched: Mapping[int, Path] = {}  # Sites, whose inputs are written as observations.py has it.
    # What the original model carries out of the window, for the residual stream's drift.
    original: Path | None = None


class Replay(NamedTuple):
    """One chunk's trials in a window. If they reach the logits, the first is the original model."""

    chunk: Chunk
    place: int  # Of its records, among so many.
    places: int
    window: range
    trials: Sequence[Trial]


class Effect(NamedTuple):
    """Of a trial's copies, as means over a chunk's tokens. None where the trial does not tell."""

    drift: float | None = None  # The residual stream's squared error, relative to its length.
    divergence: float | None = None

"""What the caller and its workers tell each other."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from imatrix.calibration.accumulators import Accumulator, Squares
from imatrix.calibration.stats import Chunk, ChunkStats
from imatrix.engine.placed import Placement
from imatrix.options.engine import EngineOptions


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


@dataclasses.dataclass(frozen=True)
class Graph:
    owners: dict[str, str]  # For each weight that gets an entry, the one whose sums it shares.
    last_use: dict[str, int]  # For each of those, the last node that adds to its sums.
    nodes: int
    digest: str
    build: str  # Of llama.cpp.
    task_chunks: int | None  # What a task should hold, where that follows from the device.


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

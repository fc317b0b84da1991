"""What the parent and its workers tell each other, and what the model's header decides."""

import collections
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from imatrix.collection.options import Options
from imatrix.collection.tally import Chunk
from imatrix.engine.options import EngineOptions
from imatrix.errors import MismatchError, ModelError, OptionError
from imatrix.formats import hub
from imatrix.formats.model import EMBEDDINGS, OUTPUT, ModelHeader, TensorInfo, read_model
from imatrix.matrix import Place, holds_experts

log = logging.getLogger(__name__)

CHUNK_SIZE = 512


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
    correlate: bool = False
    offloading: bool = False
    streaming: bool = False
    ways: Mapping[str, str] = dataclasses.field(default_factory=dict)
    repack: bool = False


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the engine tells without reading the weights."""

    engine: EngineOptions  # With the placement decided.
    offloading: bool
    notes: tuple[str, ...]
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


@dataclasses.dataclass(frozen=True)
class Task:
    chunks: Sequence[Chunk]
    window: range  # Of the graph's nodes.
    carried: Mapping[int, bytes] = dataclasses.field(default_factory=dict)  # By position.


class Subject:
    """The model that a run is about, with its NextN draft if it has one."""

    def __init__(self, model: Any, options: Options) -> None:
        self.header = read_model(hub.resolve(model, options.progress))
        self.draft = None
        if options.model_draft:
            self.draft = read_model(hub.resolve(options.model_draft, options.progress))
        headers = [self.header, *filter(None, [self.draft])]
        self.paths = [path for header in headers for path in header.paths]
        self.nbytes = sum(header.nbytes for header in headers)
        self.tensors = {name: t for header in headers[::-1] for name, t in header.tensors.items()}
        self.quantizable = {name for header in headers for name in header.needing_entries()}
        self.nextn_layers = _nextn_layers(self.header, self.draft) if options.nextn else 0
        self.size = chunk_size(self.header, options.ctx_size, options.ppl)
        self.setup = Setup(
            model=str(self.header.paths[0].absolute()),
            draft=str(self.draft.paths[0].absolute()) if self.draft else None,
            own_nextn=bool(self.nextn_layers and not self.draft),
            shapes={name: tensor.shape for name, tensor in self.tensors.items()},
            heads=(OUTPUT, *EMBEDDINGS),
            size=self.size,
            process_output=options.process_output,
            ppl=options.ppl,
            engine=options.engine,
        )

    def sums_bytes(self, name: str) -> int:
        """Of this weight's entry in memory."""
        columns, _, ne2, ne3 = self.tensors[name].shape
        return 16 * columns * ne2 * ne3 if self._is_matrix(name) else 0

    def samples(self) -> list[tuple[tuple[int, ...], float]]:
        """For each kind of weight, a typical multiplication and the products in a whole chunk."""
        kinds: dict[tuple[int, bool], list[TensorInfo]] = collections.defaultdict(list)
        for name, tensor in self.tensors.items():
            if self._is_matrix(name):
                kinds[tensor.type, holds_experts(name)].append(tensor)
        used = _number(self.header, "expert_used_count") or 1
        samples: list[tuple[tuple[int, ...], float]] = []
        for (kind, experts), tensors in kinds.items():
            columns, features, count, _ = max(tensors, key=lambda tensor: tensor.nbytes).shape
            rows = max(1, self.size * used // count) if experts else self.size
            work = rows * sum(math.prod(tensor.shape) for tensor in tensors)
            features = min(features, max(64, (1 << 20) // columns // 64 * 64))
            samples.append(((kind, columns, features, 2 * experts, min(rows, 512)), float(work)))
        return samples

    def _is_matrix(self, name: str) -> bool:
        return name not in EMBEDDINGS and self.tensors[name].shape[1] > 1


def _number(header: ModelHeader, key: str) -> int:
    value = header.metadata.get(f"{header.architecture}.{key}")
    return value if isinstance(value, int) else 0


def chunk_size(header: ModelHeader, asked: int | None, scoring: bool) -> int:
    """For `scoring`, a chunk's second half must hold a token that another follows."""
    trained = _number(header, "context_length")
    # Learned positions end where their table ends; other kinds go on, if badly.
    table = header.tensors.get("position_embd.weight")
    limit = min(filter(None, (trained, table.shape[1] if table else 0)), default=math.inf)
    size = asked or int(min(CHUNK_SIZE, limit))
    if table and size > table.shape[1]:
        raise OptionError(
            f"{header.paths[0]} has positions for only {table.shape[1]} tokens, not {size}; "
            "lower --ctx-size."
        )
    if scoring and size < 3:
        raise OptionError(f"A chunk of {size} tokens leaves none to score; raise --ctx-size.")
    if size > limit:
        log.warning("The model was trained on at most %d tokens, and chunks have %d.", limit, size)
    elif size < CHUNK_SIZE and not asked:
        log.info("Using chunks of %d tokens, the most that this model takes.", size)
    return size


def _nextn_layers(header: ModelHeader, draft: ModelHeader | None) -> int:
    def has_nextn(model: ModelHeader) -> bool:
        return any("nextn." in name for name in model.tensors)

    if draft:
        name, blocks = draft.paths[0], _number(header, "block_count")
        if has_nextn(header):
            raise OptionError(f"{header.paths[0]} has its own NextN layer; use --nextn, not -md.")
        if not has_nextn(draft) or any(Place.of(name).layer == 0 for name in draft.tensors):
            raise ModelError(f"{name} is not a NextN draft with a cache of its own; leave out -md.")
        widths = {_number(model, "embedding_length") for model in (header, draft)}
        tokens = {model.array_lengths.get("tokenizer.ggml.tokens") for model in (header, draft)}
        follows = any(Place.of(name).layer == blocks for name in draft.tensors)
        if draft.architecture != header.architecture or len(widths | tokens) > 2 or not follows:
            raise MismatchError(f"{name} is the draft of another model than {header.paths[0]}.")
    source = draft or header
    layers = _number(source, "nextn_predict_layers") if has_nextn(source) else 0
    if layers > 1:
        raise ModelError(
            f"{source.paths[0]} has {layers} NextN layers, and only one can be run; "
            "leave out --nextn, and they get neutral entries."
        )
    if not layers:
        log.warning("The model has no NextN layer, so --nextn changes nothing.")
    return layers

"""What a model's header decides about a run."""

import collections
import logging
import math

from imatrix.errors import MismatchError, ModelError, OptionError
from imatrix.formats.model import EMBEDDINGS, OUTPUT, ModelHeader, TensorInfo, read_model
from imatrix.matrix import Place, holds_experts
from imatrix.options.run import RunOptions
from imatrix.pipeline.messages import Setup

log = logging.getLogger(__name__)

CHUNK_SIZE = 512


class ModelSpec:
    """The model that a run is about, with its NextN draft if it has one."""

    def __init__(self, header: ModelHeader, options: RunOptions) -> None:
        self.header = header
        self._options = options
        self.draft = None
        if options.model_draft:
            self.draft = read_model(options.model_draft, options.progress)
        self.headers = headers = [self.header, *filter(None, [self.draft])]
        self.paths = [path for header in headers for path in header.paths]
        self.nbytes = sum(header.nbytes for header in headers)
        self.tensors = {name: t for header in headers[::-1] for name, t in header.tensors.items()}
        lookups = set(EMBEDDINGS) - set(self.header.head_names)
        #: The weights that may be multiplied by.
        self.matrices = {name for name, t in self.tensors.items() if t.shape[1] > 1} - lookups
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
            sums=options.sums,
            chunks=options.chunks,
        )

    def advise(self) -> None:
        """Says, once for each run, what the user may not expect."""
        advise_on_size(self.header, self._options.ctx_size)
        if self._options.nextn and not self.nextn_layers:
            log.warning("The model has no NextN layer, so --nextn changes nothing.")

    def require_unchanged(self) -> None:
        for header in self.headers:
            header.require_unchanged()

    def samples(self) -> list[tuple[tuple[int, ...], float]]:
        """For each kind of weight, a typical multiplication and the products in a whole chunk."""
        kinds: dict[tuple[int, bool], list[TensorInfo]] = collections.defaultdict(list)
        for name, tensor in self.tensors.items():
            if name in self.matrices and name not in EMBEDDINGS:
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


def _number(header: ModelHeader, key: str) -> int:
    value = header.metadata.get(f"{header.architecture}.{key}")
    return value if isinstance(value, int) else 0


def chunk_size(header: ModelHeader, asked: int | None, scoring: bool) -> int:
    """For `scoring`, a chunk's second half must hold a token that another follows."""
    table = header.tensors.get("position_embd.weight")
    size = asked or int(min(CHUNK_SIZE, _most_tokens(header)))
    if table and size > table.shape[1]:
        raise OptionError(
            f"{header.paths[0]} has positions for only {table.shape[1]} tokens, not {size}; "
            "lower --ctx-size."
        )
    if scoring and size < 3:
        raise OptionError(f"A chunk of {size} tokens leaves none to score; raise --ctx-size.")
    return size


def advise_on_size(header: ModelHeader, asked: int | None) -> None:
    limit = _most_tokens(header)
    if asked and asked > limit:
        log.warning("The model was trained on at most %d tokens, and chunks have %d.", limit, asked)
    elif not asked and limit < CHUNK_SIZE:
        log.info("Using chunks of %d tokens, the most that this model takes.", limit)


def _most_tokens(header: ModelHeader) -> float:
    """Learned positions end where their table ends; other kinds go on, if badly."""
    table = header.tensors.get("position_embd.weight")
    limits = _number(header, "context_length"), table.shape[1] if table else 0
    return min(filter(None, limits), default=math.inf)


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
    return layers

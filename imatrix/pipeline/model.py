"""What a model's header decides about a run."""

import collections
import logging
import math
from typing import Any

from imatrix.errors import MismatchError, ModelError, OptionError
from imatrix.formats.heads import head_counts
from imatrix.formats.model import EMBEDDINGS, ModelHeader, TensorInfo, read_model
from imatrix.matrix import Place, holds_experts
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath
from imatrix.pipeline.messages import Purpose, Setup
from imatrix.store import digests
from imatrix.store.keys import Key, as_flags
from imatrix.text.chunks import EDITION, Corpus

log = logging.getLogger(__name__)

CHUNK_SIZE = 512


class ModelSpec:
    """The model that a run is about, with its NextN draft if it has one."""

    def __init__(
        self,
        header: ModelHeader,
        options: RunOptions,
        purpose: Purpose = Purpose.SUM,
        *,
        head: bool = False,
        logits: bool = False,
        draft: FilePath | None = None,
    ) -> None:
        """With `head`, the output head's input is summed too. With `logits`, they are computed."""
        self.header = header
        self.options = options
        self.draft = read_model(draft, options.progress) if draft else None
        self.headers = headers = [self.header, *filter(None, [self.draft])]
        self.paths = [path for header in headers for path in header.paths]
        self.nbytes = sum(header.nbytes for header in headers)
        self.tensors = {name: t for header in headers[::-1] for name, t in header.tensors.items()}
        lookups = set(EMBEDDINGS) - set(self.header.head_names)
        #: The weights that may be multiplied by.
        self.matrices = {name for name, t in self.tensors.items() if t.shape[1] > 1} - lookups
        self.quantizable = {name for header in headers for name in header.needing_entries()}
        self.head_counts = head_counts(*headers)
        self.nextn_layers = _nextn_layers(self.header, self.draft) if options.nextn else 0
        self.size = chunk_size(self.header, options.ctx_size)
        if logits:
            require_scorable(self.size)
        self.setup = Setup(
            model=str(self.header.paths[0].absolute()),
            draft=str(self.draft.paths[0].absolute()) if self.draft else None,
            own_nextn=bool(self.nextn_layers and not self.draft),
            tensors=self.tensors,
            size=self.size,
            purpose=purpose,
            head=head,
            logits=logits or purpose is Purpose.SCORE,
            engine=options.engine,
            sums=options.sums,
            chunks=options.chunks,
            mirrored=options.matmul != "ggml",
        )

    def choices(self) -> dict[str, Any]:
        """The options that shape the result, as JSON holds them."""
        values: dict[str, Any] = {}
        for group in (self.options, self.options.text, self.options.engine):
            values |= group.affecting_results()
        return values | {"ctx_size": self.size}

    def key(self, method: str, corpus: Corpus) -> Key:
        """Of a run over this text."""
        chosen = self.choices()
        of_text = "chunks", "until_converged", *self.options.text.affecting_results()
        text = as_flags({name: chosen.pop(name, None) for name in of_text})
        text["edition"] = EDITION
        text["text"] = digests.of_openings(corpus.paths)
        if particulars := corpus.particulars():
            text["text"] = digests.of_value([text["text"], particulars])
        draft = {"draft model": self.draft and self.draft.fingerprint}
        return Key(method, self.header.fingerprint, as_flags(chosen) | draft, text)

    def advise(self) -> None:
        """Says, once for each run, what the user may not expect."""
        advise_on_size(self.header, self.options.ctx_size)
        if self.options.nextn and not self.nextn_layers:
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
        used = self.header.number("expert_used_count") or 1
        samples: list[tuple[tuple[int, ...], float]] = []
        for (kind, experts), tensors in kinds.items():
            columns, features, count, _ = max(tensors, key=lambda tensor: tensor.nbytes).shape
            rows = max(1, self.size * used // count) if experts else self.size
            work = rows * sum(math.prod(tensor.shape) for tensor in tensors)
            features = min(features, max(64, (1 << 20) // columns // 64 * 64))
            samples.append(((kind, columns, features, 2 * experts, min(rows, 512)), float(work)))
        return samples


def chunk_size(header: ModelHeader, asked: int | None) -> int:
    table = header.tensors.get("position_embd.weight")
    size = asked or int(min(CHUNK_SIZE, _most_tokens(header)))
    if table and size > table.shape[1]:
        raise OptionError(
            f"{header.paths[0]} has positions for only {table.shape[1]} tokens, not {size}; "
            "lower --ctx-size."
        )
    return size


def require_scorable(size: int) -> None:
    """A chunk's second half must hold a token that another follows."""
    if size < 3:
        raise OptionError(f"A chunk of {size} tokens leaves none to score; raise --ctx-size.")


def advise_on_size(header: ModelHeader, asked: int | None) -> None:
    limit = _most_tokens(header)
    if asked and asked > limit:
        log.warning("The model was trained on at most %d tokens, and chunks have %d.", limit, asked)
    elif not asked and limit < CHUNK_SIZE:
        log.info("Using chunks of %d tokens, the most that this model takes.", limit)


def _most_tokens(header: ModelHeader) -> float:
    """Learned positions end where their table ends; other kinds go on, if badly."""
    table = header.tensors.get("position_embd.weight")
    limits = header.number("context_length"), table.shape[1] if table else 0
    return min(filter(None, limits), default=math.inf)


def _nextn_layers(header: ModelHeader, draft: ModelHeader | None) -> int:
    def has_nextn(model: ModelHeader) -> bool:
        return any("nextn." in name for name in model.tensors)

    if draft:
        name = draft.paths[0]
        blocks = header.number("block_count")
        if has_nextn(header):
            raise OptionError(f"{header.paths[0]} has its own NextN layer; use --nextn, not -md.")
        if not has_nextn(draft) or any(Place.of(name).layer == 0 for name in draft.tensors):
            raise ModelError(f"{name} is not a NextN draft with a cache of its own; leave out -md.")
        widths = {model.number("embedding_length") for model in (header, draft)}
        tokens = {model.array_lengths.get("tokenizer.ggml.tokens") for model in (header, draft)}
        follows = any(Place.of(name).layer == blocks for name in draft.tensors)
        if draft.architecture != header.architecture or len(widths | tokens) > 2 or not follows:
            raise MismatchError(f"{name} is the draft of another model than {header.paths[0]}.")
    source = draft or header
    layers = source.number("nextn_predict_layers") if has_nextn(source) else 0
    if layers > 1:
        raise ModelError(
            f"{source.paths[0]} has {layers} NextN layers, and only one can be run; "
            "leave out --nextn, and they get neutral entries."
        )
    return layers

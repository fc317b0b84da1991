"""The memory that a model will take on devices, found without allocating it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from imatrix.engine.abi import container, library, log, params
from imatrix.engine.abi.blocks import row_bytes, type_number
from imatrix.engine.abi.context import Context
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.mtmd import Mtmd
from imatrix.engine.model import stages
from imatrix.engine.model.loading import Model
from imatrix.errors import EngineError, ModelError
from imatrix.formats.header import padded
from imatrix.formats.model import read_model
from imatrix.options.engine import EngineOptions

MIB = 2**20
_SERVER_SLOTS = 4
_SHORT_CONTEXT = 256
# A share of the compute buffers, for what llama.cpp sizes only when it really allocates: the
# matrices that rotate some caches, and a second graph of some recurrent models.
_UNTOLD = 0.05


@dataclass(frozen=True)
class Demand:
    """What a run will ask of a model."""

    size: int  # Of a chunk.
    nextn: bool = False
    head: bool = True  # Whether it needs the logits.
    summing: bool = False  # Whether it hooks the graph. Only such a run batches several chunks.
    chunks: int | None = None


@dataclass(frozen=True)
class Footprint:
    layers: int  # As -ngl counts them: the blocks, and the output after them.
    cache: int  # Keys, values and recurrent state of all blocks.
    compute: dict[str, int]  # By buffer name: the graph's results, any logits among them.
    sequences: int  # Chunks in a batch.


def measure(path: str, options: EngineOptions, demand: Demand) -> Footprint:
    """Plans a run with exactly these options."""
    planning = replace(options, load_mode="none", check_tensors=False)
    with Model(path, planning, nextn=demand.nextn, no_alloc=True) as model:
        blocks = llama.llama_model_n_layer(model.pointer)
        if llama.has("llama_model_n_layer_nextn"):  # Without it, they are counted above.
            blocks += llama.llama_model_n_layer_nextn(model.pointer)
        count = stages.sequences(model, demand.size, demand.nextn) if demand.summing else 1
        fields = stages.without_logits(model, demand.nextn, demand.head)
        if not demand.summing and not model.setting("pooling_type"):
            fields = fields or stages.few_logits(model)
        buffers = model.new_context(demand.size, 1, count, **fields).buffers()
        return Footprint(blocks + 1, buffers.cache, buffers.compute, count)


def tensor_sizes(path: str) -> dict[str, int]:
    """The bytes of each tensor, over all parts of the model."""
    return {name: tensor.nbytes for name, tensor in read_model(path).tensors.items()}


class Gauge:
    """In a worker: what llama.cpp's own programs allocate for a model, with their defaults."""

    def __init__(self) -> None:
        library.start()

    def hollow_copy(self, model: Path, types: Mapping[str, str], path: Path) -> None:
        """Writes the header that the model has with these types, and a hole for its weights."""
        listed = []
        nbytes = 0
        for name, tensor in read_model(model).tensors.items():
            kind = type_number(types[name])
            listed.append((name, kind, tensor.shape))
            nbytes += padded(row_bytes(kind, math.prod(tensor.shape)))
        [header] = container.headers(model, 0, [((), listed)])
        with path.open("wb") as file:
            file.write(header)
            file.truncate(len(header) + nbytes)

    def buffers(
        self, path: Path, contexts: Sequence[int], override_kv: Sequence[tuple[str, Any]]
    ) -> list[int]:
        """For each context, the bytes beside the weights. The CPU's sizes stand for any device's.

        llama-server has caches for several conversations, and the other programs have room for
        more logits, so either may need the more.
        """
        server: dict[str, Any] = {"n_seq_max": _SERVER_SLOTS, "kv_unified": True}
        if llama.has("llama_context_params.n_outputs_max"):
            server["n_outputs_max"] = _SERVER_SLOTS
        options = EngineOptions(load_mode="none", override_kv=override_kv).on_cpu()
        with Model(path, options, no_alloc=True) as model:
            return [max(_total(model, size), _total(model, size, **server)) for size in contexts]

    def refusal(self, path: Path, override_kv: Sequence[tuple[str, Any]]) -> str:
        """Why llama.cpp cannot run the model. Empty if it can."""
        try:
            self.buffers(path, [_SHORT_CONTEXT], override_kv)
        except (EngineError, ModelError) as error:
            return str(error).rpartition(f"{path}: ")[2].rstrip(".")
        return ""

    def projector_buffers(self, projector: Path, path: Path) -> int:
        """What libmtmd reserves when it warms up. Its C interface tells that only by loading."""
        lines: list[str] = []
        options = EngineOptions(load_mode="none").on_cpu()
        with Model(path, options, no_alloc=True) as model, log.listening(lines.append):
            if not Mtmd(str(projector), model.pointer, 1, None, warmup=True).pointer:
                cause = " ".join(log.last_errors().partition("hint:")[0].split()).rstrip(". ")
                raise ModelError(
                    f"llama.cpp cannot load {projector} as the projector of {path}, so its memory "
                    f"is unknown: {cause}; use the one that was made with this model."
                )
        return log.buffers("".join(lines), has_cache=False).total


def _total(model: Model, size: int, **fields: Any) -> int:
    defaults = llama.llama_context_default_params()
    context = Context(model.pointer, params.filled(defaults, n_ctx=size, swa_full=False, **fields))
    if not context.pointer:
        raise EngineError(f"llama.cpp cannot make a {size}-token context: {log.last_errors()}")
    try:
        buffers = context.buffers()
        return buffers.total + math.ceil(_UNTOLD * sum(buffers.compute.values()))
    finally:
        llama.llama_free(context.pointer)

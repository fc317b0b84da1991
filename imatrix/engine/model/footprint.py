"""The memory that a model will take on devices, found without allocating it."""

from dataclasses import dataclass, replace

from imatrix.engine.abi.library import llama
from imatrix.engine.model import stages
from imatrix.engine.model.loading import Model
from imatrix.formats.model import read_model
from imatrix.options.engine import EngineOptions

MIB = 2**20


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

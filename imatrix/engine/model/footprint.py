"""The memory that a model will take on devices, found without allocating it."""

from dataclasses import dataclass, replace

from imatrix.engine.abi import container
from imatrix.engine.abi.library import llama
from imatrix.engine.model.loading import Model
from imatrix.formats import splits
from imatrix.options.engine import EngineOptions

MIB = 2**20


@dataclass(frozen=True)
class Footprint:
    layers: int  # As -ngl counts them: the blocks, and the output after them.
    cache: int  # Keys, values and recurrent state of all blocks.
    compute: dict[str, int]  # By buffer name: the graph's results, the logits among them.


def measure(path: str, options: EngineOptions, size: int, nextn: bool) -> Footprint:
    """Plans a run of `size`-token chunks with exactly these options."""
    planning = replace(options, load_mode="none", check_tensors=False)
    with Model(path, planning, nextn=nextn, no_alloc=True) as model:
        blocks = llama.llama_model_n_layer(model.pointer)
        if llama.has("llama_model_n_layer_nextn"):  # Without it, they are counted above.
            blocks += llama.llama_model_n_layer_nextn(model.pointer)
        return Footprint(blocks + 1, *model.new_context(size, threads=1).buffers())


def tensor_sizes(path: str) -> dict[str, int]:
    """The bytes of each tensor, over all parts of the model."""
    return dict(size for part in splits.all_parts(path) for size in container.tensor_sizes(part))

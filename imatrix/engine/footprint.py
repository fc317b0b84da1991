"""The memory that a model will take on devices, found without allocating it."""

import re
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, replace

from imatrix.engine import container, library
from imatrix.engine.library import llama
from imatrix.engine.loading import Model
from imatrix.engine.options import EngineOptions

MIB = 2**20

# The C API has no call for these sizes, but the log of a load without allocation gives them.
_COMPUTE = re.compile(r"(\S+) compute buffer size = *([\d.]+) MiB")
_CACHE = re.compile(r": size = *([\d.]+) MiB \(")


@dataclass(frozen=True)
class Footprint:
    layers: int  # As -ngl counts them: the blocks, and the output after them.
    cache: int  # Keys, values and recurrent state of all blocks.
    compute: dict[str, int]  # By buffer name: the graph's results, the logits among them.


def measure(path: str, options: EngineOptions, size: int, nextn: bool) -> Footprint:
    """Plans a run of `size`-token chunks with exactly these options."""
    log: list[str] = []
    planning = replace(options, load_mode="none", check_tensors=False)
    with library.listening(log.append), Model(path, planning, nextn=nextn, no_alloc=True) as model:
        model.new_context(size, threads=1)
        extra = library.function("llama_model_n_layer_nextn", c_int32, c_void_p)
        blocks = llama.llama_model_n_layer(model.pointer) + extra(model.pointer)
    return from_log("".join(log), blocks + 1)


def from_log(text: str, layers: int = 0) -> Footprint:
    """The buffers that llama.cpp's log shows for the making of a context."""
    return Footprint(
        layers=layers,
        cache=round(sum(float(amount) for amount in _CACHE.findall(text)) * MIB),
        compute={buffer: round(float(amount) * MIB) for buffer, amount in _COMPUTE.findall(text)},
    )


def tensor_sizes(path: str) -> dict[str, int]:
    """The bytes of each tensor, over all parts of the model."""
    parts = [path]
    if split := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path, re.DOTALL):
        numbers = range(1, int(split[2]) + 1)
        parts = [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in numbers]
    count = library.function("gguf_get_n_tensors", c_int64, c_void_p)
    name = library.function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
    nbytes = library.function("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
    sizes = {}
    for part in parts:
        with container.opened(part) as header:
            for index in range(count(header)):
                sizes[name(header, index).decode(errors="replace")] = nbytes(header, index)
    return sizes

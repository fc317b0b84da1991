"""The slowest of ggml's common encoders on vectors, wherever that gives the very same bytes.

The K types, Q4_0 and Q5_0 search 19 or 37 scales for each group of values, which is most of the
time that quantizing takes. ggml does so a value at a time, and kernel_source/k_quants.h in several
blocks at once. A build of ggml that searches otherwise, or that fuses multiply-adds, keeps its own
encoder.
"""

import functools
import threading

import numpy as np

from imatrix.engine.abi import blocks
from imatrix.engine.abi.blocks import Blocks, Bytes, Floats
from imatrix.engine.abi.kernel import Kernel
from imatrix.engine.abi.library import llama
from imatrix.engine.compute import kernel
from imatrix.ggml_types import TENSOR_TYPES

SOURCE = kernel.read_source("vectors", "k_quants")
_NAMES = "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0"
_BITS = {TENSOR_TYPES[name]: int(name[1]) for name in _NAMES}
_CALLED = "ggml_quantize_chunk", "ggml_fp32_to_fp16", "ggml_fp16_to_fp32"
_proving = threading.Lock()


class KQuant(Blocks):
    def __init__(self, kind: int, library: Kernel) -> None:
        super().__init__(kind)
        self._library = library
        self._functions = np.array([llama.address(name) for name in _CALLED], np.uintp)

    def unchecked(self, values: Floats, importance: Floats | None) -> Bytes:
        if importance is None:  # Then ggml has another, shorter search.
            return super().unchecked(values, None)
        values, weights = (np.ascontiguousarray(each, np.float32) for each in (values, importance))
        assert weights.shape == values.shape[1:]
        per_row = len(weights) // self.size
        data = np.zeros((len(values), per_row * self.nbytes), np.uint8)
        count = len(values) * per_row
        addresses = [array.ctypes.data for array in (values, weights, data, self._functions)]
        layout = self.kind, _BITS[self.kind], self.size, self.nbytes
        self._library.encode_k(*layout, count, per_row, *addresses)
        return data

    def agrees_with_ggml(self) -> bool:
        """On weights like a model's, and on some so far from zero that the last bit decides."""
        random = np.random.default_rng(0)
        values = random.standard_t(5, (96, 256)).astype(np.float32)
        values[64:] -= np.geomspace(1e2, 1e5, 32, dtype=np.float32)[:, None]
        importance = np.exp(random.standard_normal(256, np.float32))
        theirs = blocks.encode(self.kind, values, importance)
        return np.array_equal(self.unchecked(values, importance), theirs)


def codec(kind: int) -> Blocks:
    """The fastest encoder of a type that gives ggml's bytes."""
    if kind not in _BITS:
        return Blocks(kind)
    with _proving:
        return _proven(kind)


@functools.cache
def _proven(kind: int) -> Blocks:
    library = kernel.load(source=SOURCE, fused=False)
    fast = KQuant(kind, library) if library else None
    return fast if fast and fast.agrees_with_ggml() else Blocks(kind)

"""Real ggml tensors in awkward layouts, and their elements as ggml itself reads them."""

import itertools

import numpy as np
from hypothesis import strategies as st

from imatrix.engine.abi import tensor
from imatrix.engine.abi.bench import Bench
from imatrix.engine.abi.library import llama
from imatrix.ggml_types import BF16, F16, F32, I32

SIZES = {F32: 4, F16: 2, BF16: 2, I32: 4}


class Workshop(Bench):
    def strided(self, kind, values, order=(0, 1, 2, 3), gaps=(0, 0, 0), offset=0):
        """A view that holds `values`, whose dimension i lies at place order[i] in memory.

        `gaps` are elements left after each row, plane and block; `offset` is in bytes.
        """
        shape, size = (*values.shape[::-1], 1, 1, 1)[:4], SIZES[kind]
        stored = [shape[order.index(place)] for place in range(4)]
        nb = [size]
        for length, gap in zip(stored, gaps, strict=False):
            nb.append(nb[-1] * length + gap * size)
        whole = tensor.new_tensor(self.context, kind, (offset + nb[3] * stored[3]) // size + 1)
        view = llama.ggml_view_4d(self.context, whole.address, *stored, *nb[1:], offset)
        permuted = llama.ggml_permute(self.context, view, *map(order.index, range(4)))
        self.allocate()
        tensor.fill(whole, np.full(whole.nbytes, 0xFF, np.uint8))  # NaN in every gap.
        for index, value in np.ndenumerate(values.reshape(shape[::-1])):
            llama.ggml_set_f32_nd(permuted, *index[::-1], value)
        return tensor.at(permuted)

    def compute(self, node):
        self.runner(node)()
        return read(node)


def read(source):
    """Element by element through ggml, indexed [i3, i2, i1, i0]."""
    get = llama.ggml_get_f32_nd
    shape = source.shape[::-1]
    indices = itertools.product(*map(range, shape))
    return np.array([get(source.address, *index[::-1]) for index in indices]).reshape(shape)


layouts = st.fixed_dictionaries(
    {
        "order": st.permutations(range(4)).map(tuple),
        "gaps": st.tuples(*[st.integers(0, 3)] * 3),
        "offset": st.integers(0, 7),
    }
)

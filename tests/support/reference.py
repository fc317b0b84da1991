"""A second, naive collector, for entries that llama-imatrix has no answer to.

It shares no plan, routing or reader with the product: the engine computes every node, and each
row is looked up by ggml's own rule.
Usage: python -m tests.support.reference MODEL TOKENS.npy OUT.npz
"""

import ctypes
import itertools
import re
import sys

import llama_cpp as llama
import numpy as np

from imatrix.engine.abi.tensor import at, op_name
from imatrix.formats.model import read_model


def row(tensor, i1, i2, i3, kind=ctypes.c_float):
    start = tensor.data + i1 * tensor.nb[1] + i2 * tensor.nb[2] + i3 * tensor.nb[3]
    span = (kind * ((tensor.ne[0] - 1) * tensor.nb[0] // 4 + 1)).from_address(start)
    return np.array(span)[:: max(tensor.nb[0] // 4, 1)]


def add(node, shapes, found):
    weight, x = node.source(0), node.source(1)
    name = re.sub(r" \(.*", "", weight.label)
    if name not in shapes or shapes[name][0] != x.ne[0]:
        return
    matrices = shapes[name][2] * shapes[name][3]
    # The last column counts the rows.
    sums = found.setdefault(name, np.zeros((matrices, x.ne[0] + 1)))
    for i3, i2, i1 in itertools.product(*map(range, node.ne[:0:-1])):
        if op_name(node.op) == "MUL_MAT_ID":
            matrix = row(node.source(2), i2, 0, 0, ctypes.c_int32)[i1]
            values = row(x, i1 % x.ne[1], i2, 0)
        else:
            matrix = i2 // (x.ne[2] // weight.ne[2]) if matrices > 1 else 0
            matrix += weight.view_offs // weight.storage().nb[2]
            values = row(x, i1, i2, i3)
        if matrix >= 0:
            sums[matrix] += np.append(values.astype(float) ** 2, 1)


def collect(path, chunks):
    shapes, found = {name: t.shape for name, t in read_model(path).tensors.items()}, {}

    @llama.ggml_backend_sched_eval_callback
    def callback(address, asking, _):
        node = at(address)
        if asking:
            return op_name(node.op) in ("MUL_MAT", "MUL_MAT_ID")
        add(node, shapes, found)
        return True

    def process(function, tokens):
        function(context, llama.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens), len(tokens)))

    model = llama.llama_model_load_from_file(str(path).encode(), llama.llama_model_default_params())
    paired = llama.llama_model_has_encoder(model)
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = chunks.shape[1]
    params.n_threads = params.n_threads_batch = 1
    params.cb_eval, params.swa_full, params.embeddings = callback, False, True
    params.pooling_type = llama.LLAMA_POOLING_TYPE_NONE if paired else llama.LLAMA_POOLING_TYPE_RANK
    context = llama.llama_init_from_model(model, params)
    for tokens in chunks:
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        if paired:
            process(llama.llama_encode, tokens)
            tokens = np.insert(tokens[:-1], 0, llama.llama_model_decoder_start_token(model))
        process(llama.llama_decode, tokens)
    return found


if __name__ == "__main__":
    np.savez(sys.argv[3], **collect(sys.argv[1], np.load(sys.argv[2]).astype(np.int32)))

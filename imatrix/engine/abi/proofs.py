"""Checks that a build's libraries are what its headers say, and behave as we rely on.

Headers can be stale, as after a pull without a rebuild. Only numbers are compared here: a pointer
that is read through a wrong layout must never be followed.
"""

import contextlib
import ctypes
from typing import Any

import numpy as np

from imatrix import ggml_types
from imatrix.engine.abi import linking
from imatrix.engine.abi.binding import Binding
from imatrix.ggml_types import F16, F32

# Defaults that follow from a field's meaning, and so stay as the structures change.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama_model": {
        **dict.fromkeys(("devices", "tensor_buft_overrides", "tensor_split", "kv_overrides")),
        **dict.fromkeys(("vocab_only", "check_tensors", "no_host", "no_alloc", "use_mlock"), False),
        **dict.fromkeys(("use_extra_bufts", "use_mmap"), True),
        "split_mode": "LLAMA_SPLIT_MODE_LAYER",
        "main_gpu": 0,
    },
    "llama_context": {
        "n_seq_max": 1,
        "n_threads": "GGML_DEFAULT_N_THREADS",
        "rope_scaling_type": "LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED",
        "pooling_type": "LLAMA_POOLING_TYPE_UNSPECIFIED",
        "rope_freq_base": 0,
        "yarn_ext_factor": -1,
        "cb_eval": None,
        **dict.fromkeys(("type_k", "type_v"), F16),
        "embeddings": False,
        **dict.fromkeys(("offload_kqv", "op_offload"), True),
    },
    "llama_model_quantize": {
        **dict.fromkeys(("output_tensor_type", "token_embedding_type"), "GGML_TYPE_COUNT"),
        **dict.fromkeys(("allow_requantize", "only_copy", "pure", "keep_split", "dry_run"), False),
        "quantize_output_tensor": True,
        **dict.fromkeys(("imatrix", "kv_overrides", "tt_overrides")),
    },
}


def parameters(llama: Binding) -> None:
    """The default parameters read back as they should."""
    facts = {}
    for name, expected in _DEFAULTS.items():
        found = getattr(llama, f"{name}_default_params")()
        for field, value in expected.items():
            if llama.has(label := f"{name}_params.{field}"):
                wanted = getattr(llama, value) if isinstance(value, str) else value
                facts[label] = getattr(found, field) == wanted
    _require(llama, facts)


def tensors(llama: Binding) -> None:
    """Tensors that ggml makes read back as they were made."""
    with llama.arena(with_data=True) as context:
        weight = llama.ggml_new_tensor_2d(context, F16, 5, 3)
        whole = llama.ggml_new_tensor_4d(context, F32, 7, 6, 3, 2)
        part = llama.ggml_view_2d(context, whole, 5, 4, 28, 8)
        product = llama.ggml_mul_mat(context, weight, part)
        llama.ggml_set_name(product, b"product")
        llama.ggml_set_input(whole)
        llama.ggml_set_output(product)
        w, x, view, y = map(llama.ggml_tensor.from_address, (weight, whole, part, product))
        flags = llama.GGML_TENSOR_FLAG_INPUT, llama.GGML_TENSOR_FLAG_OUTPUT
        facts = {
            # The rest is a ggml_object.
            "size": llama.ggml_tensor_overhead() - ctypes.sizeof(llama.ggml_tensor) == 32,
            "type": (w.type, x.type) == (F16, F32),
            "ne": x.ne[:] == [7, 6, 3, 2],
            "nb": x.nb[:] == [4, 28, 168, 504],
            "op": (x.op, y.op) == (0, llama.GGML_OP_MUL_MAT),
            "op_params": view.op_params[0] == 8,
            "flags": (x.flags, y.flags) == flags,
            "src": y.src[:3] == [weight, part, None],
            "view_src": (view.view_src, view.view_offs) == (whole, 8),
            "data": y.data == llama.ggml_get_data(product),
            "name": y.name == b"product",
        }
    _require(llama, {f"ggml_tensor.{field}": holds for field, holds in facts.items()})


def types(llama: Binding) -> None:
    """ggml's types have the numbers and the sizes that GGUF files give them."""
    facts = {}
    for name, size in {"F32": 4, "F16": 2, "BF16": 2, "I32": 4}.items():
        number = getattr(ggml_types, name)
        traits = llama.ggml_type_traits.from_address(llama.ggml_get_type_traits(number))
        found = getattr(llama, f"GGML_TYPE_{name}"), traits.blck_size, traits.type_size
        facts[f"GGML_TYPE_{name}"] = found == (number, 1, size)
    _require(llama, facts)


def backends(llama: Binding) -> None:
    """The backends load, and the CPU is among them."""
    linking.load_backends(llama)
    llama.llama_backend_init()  # Only now: with no backend it would search the current folder.


def computing(llama: Binding) -> None:
    """The CPU computes a product, and skips it when it is told to."""
    device = llama.ggml_backend_dev_by_type(llama.GGML_BACKEND_DEVICE_TYPE_CPU)
    with llama.arena(with_data=True) as context, contextlib.ExitStack() as stack:
        backend = llama.ggml_backend_dev_init(device, None)
        stack.callback(llama.ggml_backend_free, backend)
        registry = llama.ggml_backend_dev_backend_reg(device)
        name = "ggml_backend_set_n_threads"
        llama.extension(registry, name, f"{name}_t")(backend, 1)
        weight, x = (llama.ggml_new_tensor_2d(context, kind, 64, 4) for kind in (F16, F32))
        product = llama.ggml_mul_mat(context, weight, x)
        graph = llama.ggml_new_graph_custom(context, 8, False)
        llama.ggml_build_forward_expand(graph, product)
        numbers = np.arange(256).reshape(4, 64) % 7
        for tensor, kind in ((weight, np.float16), (x, np.float32)):
            data = numbers.astype(kind).tobytes()
            ctypes.memmove(llama.ggml_get_data(tensor), data, len(data))
        node = llama.ggml_tensor.from_address(product)
        result = np.asarray((ctypes.c_float * 4 * 4).from_address(node.data))
        for expected, fault in (
            (numbers @ numbers.T, "multiplies wrongly on this CPU"),
            (0, "computes a node that it is told to skip"),
        ):
            result[:] = 0
            llama.ggml_backend_graph_compute(backend, graph)
            if (result != expected).any():
                raise llama.build.unusable(fault)
            node.flags &= ~llama.GGML_TENSOR_FLAG_COMPUTE


#: In this order: each rests on those before it.
ALL = {each.__name__: each for each in (parameters, tensors, types, backends, computing)}


def _require(llama: Binding, facts: dict[str, bool]) -> None:
    if wrong := [name for name, holds in facts.items() if not holds]:
        raise llama.build.unusable(
            f"does not match the headers in {llama.build.headers[0]} ({', '.join(wrong[:3])})",
            "reinstall it" if llama.build.packaged else "rebuild it from those sources",
        )

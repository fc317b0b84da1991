"""Our options as llama.cpp's structures, with the defaults that llama-imatrix has."""

from collections.abc import Iterable, Sequence
from ctypes import Structure, addressof, c_char_p, c_float, c_void_p
from functools import cache
from typing import Any

from imatrix.engine.abi.devices import Device
from imatrix.engine.abi.library import llama
from imatrix.ggml_types import TENSOR_TYPES
from imatrix.options.engine import EngineOptions
from imatrix.options.engine_values import ALL_LAYERS

# The values of the enums in llama.h and ggml-cpu.h.
SPLIT_MODES = {"none": 0, "layer": 1, "row": 2, "tensor": 3}
LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}
LAZY_MODES = {"off": 0, "auto": 1, "on": 2}
FLASH_ATTN = {"auto": -1, "off": 0, "on": 1}
NUMA = {"distribute": 1, "isolate": 2, "numactl": 3}
ROPE_SCALING = {"none": 0, "linear": 1, "yarn": 2}

_KV_MEMBERS = {int: "val_i64", float: "val_f64", bool: "val_bool", bytes: "val_str"}  # By tag.
_SAME_NAME_IN_CONTEXT = (
    "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", "yarn_ext_factor",
    "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip


class _TensorRule(Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


@cache
def start_numa(strategy: str) -> None:
    llama.llama_numa_init(NUMA[strategy])


def for_model(
    options: EngineOptions,
    sharing: Sequence[Device],
    rules: Sequence[tuple[str, Device]],
    **fields: Any,
) -> Any:
    """llama.cpp keeps pointers into the result, which must outlive the model."""
    params = llama.llama_model_default_params()
    params.devices_kept = ended(c_void_p, [device.handle for device in sharing])
    params.rules_kept = ended(_TensorRule, [(p.encode(), to.buffer_handle) for p, to in rules])
    layers = ALL_LAYERS if options.n_gpu_layers is None else options.n_gpu_layers
    return _filled(
        params,
        devices=addressof(params.devices_kept),
        tensor_buft_overrides=addressof(params.rules_kept) if rules else None,
        n_gpu_layers=layers if sharing else 0,
        split_mode=SPLIT_MODES[options.split_mode if sharing else "layer"],
        # With split mode none, the list of devices is already down to the main one.
        main_gpu=0 if options.split_mode == "none" else options.main_gpu,
        tensor_split=(c_float * llama.llama_max_devices())(*options.tensor_split),
        load_mode=LOAD_MODES[options.load_mode],
        lazy_mode=LAZY_MODES[options.lazy_mode],
        kv_overrides=overrides(options.override_kv),
        check_tensors=options.check_tensors,
        no_host=options.no_host,
        **fields,
    )


def for_context(options: EngineOptions, size: int, step: int, threads: int, **fields: Any) -> Any:
    """For one sequence of `size` tokens, computed `step` at a time."""
    given = {name: getattr(options, name) for name in _SAME_NAME_IN_CONTEXT}
    given["rope_scaling_type"] = options.rope_scaling and ROPE_SCALING[options.rope_scaling]
    return _filled(
        llama.llama_context_default_params(),
        n_ctx=size,
        n_batch=size,
        n_ubatch=step,
        n_seq_max=1,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn_type=FLASH_ATTN[options.flash_attn],
        type_k=TENSOR_TYPES[options.cache_type_k.upper()],
        type_v=TENSOR_TYPES[options.cache_type_v.upper()],
        offload_kqv=not options.no_kv_offload,
        op_offload=not options.no_op_offload,
        swa_full=False,  # The C API's default is True, the tools' is False.
        **{name: value for name, value in given.items() if value is not None},
        **fields,
    )


def overrides(pairs: Iterable[tuple[str, Any]]) -> Any:
    """Values for keys of a model's header."""
    rows = []
    for key, given in pairs:
        value = given.encode() if isinstance(given, str) else given
        tag = list(_KV_MEMBERS).index(type(value))
        rows.append(llama.llama_model_kv_override(tag, key.encode()))
        setattr(rows[-1].value, _KV_MEMBERS[type(value)], value)
    return ended(llama.llama_model_kv_override, rows)


def ended(element: Any, items: Sequence[Any]) -> Any:
    """A C array with the zeroed item that ends it."""
    return (element * (len(items) + 1))(*items)


def _filled(params: Any, **fields: Any) -> Any:
    for name, value in fields.items():
        getattr(params, name)  # ctypes would take a misspelt field for a new attribute.
        setattr(params, name, value)
    return params

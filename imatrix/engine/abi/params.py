"""Our options as llama.cpp's structures, with the defaults that llama-imatrix has."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import c_float, c_void_p
from functools import cache
from typing import Any

from imatrix.engine.abi.blocks import type_number
from imatrix.engine.abi.devices import Device
from imatrix.engine.abi.library import llama, require
from imatrix.options.engine import EngineOptions
from imatrix.options.engine_values import ALL_LAYERS

# Where an enumerator is not an option's value in capitals.
_SPELLINGS = {
    "LLAMA_LOAD_MODE": {"mmap+mlock": "MMAP_MLOCK", "dio": "DIRECT_IO"},
    "LLAMA_FLASH_ATTN_TYPE": {"on": "ENABLED", "off": "DISABLED"},
}
_KV_TYPES = {
    int: ("INT", "val_i64"),
    float: ("FLOAT", "val_f64"),
    bool: ("BOOL", "val_bool"),
    bytes: ("STR", "val_str"),
}
_SAME_NAME_IN_CONTEXT = (
    "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", "yarn_ext_factor",
    "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip


@cache
def start_numa(strategy: str) -> None:
    llama.llama_numa_init(_enumerator("GGML_NUMA_STRATEGY", strategy, "--numa"))


def for_model(
    options: EngineOptions,
    sharing: Sequence[Device],
    rules: Sequence[tuple[str, Device]],
    nextn: bool = False,
    **fields: Any,
) -> Any:
    """llama.cpp keeps pointers into the result, which must outlive the model."""
    if nextn:
        require("a NextN layer")
        fields["load_mtp"] = True
    if options.lazy_mode == "on" or llama.has("llama_model_params.lazy_mode"):
        fields["lazy_mode"] = _enumerator("LLAMA_LAZY_MODE", options.lazy_mode, "--lazy-mode")
    layers = ALL_LAYERS if options.n_gpu_layers is None else options.n_gpu_layers
    split_mode = options.split_mode if sharing else "layer"
    placed = [{"pattern": pattern.encode(), "buft": to.buffer_handle} for pattern, to in rules]
    if placed:
        fields["tensor_buft_overrides"] = ended(llama.llama_model_tensor_buft_override, placed)
    return filled(
        llama.llama_model_default_params(),
        devices=(c_void_p * (len(sharing) + 1))(*(device.handle for device in sharing)),
        n_gpu_layers=layers if sharing else 0,
        split_mode=_enumerator("LLAMA_SPLIT_MODE", split_mode, "--split-mode"),
        # With split mode none, the list of devices is already down to the main one.
        main_gpu=0 if options.split_mode == "none" else options.main_gpu,
        tensor_split=(c_float * llama.llama_max_devices())(*options.tensor_split),
        kv_overrides=overrides(options.override_kv),
        check_tensors=options.check_tensors,
        no_host=options.no_host,
        **_load_mode(options.load_mode),
        **fields,
    )


def for_context(options: EngineOptions, size: int, step: int, threads: int, **fields: Any) -> Any:
    """For sequences of `size` tokens, computed `step` at a time: a part of one, or several."""
    sequences = max(1, step // size)
    given = {name: getattr(options, name) for name in _SAME_NAME_IN_CONTEXT}
    if sequences > 1 and fields.get("embeddings"):
        fields["kv_unified"] = True  # With a cache for each, llama.cpp would run them one by one.
    if options.rope_scaling:
        scaling = _enumerator("LLAMA_ROPE_SCALING_TYPE", options.rope_scaling, "--rope-scaling")
        fields["rope_scaling_type"] = scaling
    return filled(
        llama.llama_context_default_params(),
        n_ctx=size * sequences,
        n_batch=size * sequences,
        n_ubatch=step,
        n_seq_max=sequences,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn_type=_enumerator("LLAMA_FLASH_ATTN_TYPE", options.flash_attn, "--flash-attn"),
        type_k=type_number(options.cache_type_k),
        type_v=type_number(options.cache_type_v),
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
        kind, member = _KV_TYPES[type(value)]
        tag = getattr(llama, f"LLAMA_KV_OVERRIDE_TYPE_{kind}")
        rows.append({"tag": tag, "key": key.encode(), member: value})
    return ended(llama.llama_model_kv_override, rows)


def ended(structure: Any, rows: Sequence[dict[str, Any]]) -> Any:
    """A C array of structures with these fields, and the zeroed one that ends it."""
    return (structure * (len(rows) + 1))(*(filled(structure(), **row) for row in rows))


def filled(structure: Any, **fields: Any) -> Any:
    """Sets fields by name. An array or a callback then lives as long as the structure."""
    for name, value in fields.items():
        if not hasattr(structure, name):  # ctypes would take it for a new attribute.
            raise llama.build.unusable(f"lacks {type(structure).__name__}.{name}")
        if value is not None and not isinstance(value, int | float | bytes):
            setattr(structure, f"{name}_kept", value)
            value = ctypes.cast(value, c_void_p).value
        setattr(structure, name, value)
    return structure


def _enumerator(prefix: str, value: str, flag: str) -> int:
    name = f"{prefix}_{_SPELLINGS.get(prefix, {}).get(value, value.upper())}"
    llama.require(f"{flag} {value}", name)
    return int(getattr(llama, name))


def _load_mode(mode: str) -> dict[str, Any]:
    if not llama.has("llama_model_params.load_mode"):  # It has a switch for each.
        mapped = mode == "auto" or "mmap" in mode
        return {"use_mmap": mapped, "use_mlock": "mlock" in mode, "use_direct_io": mode == "dio"}
    if mode == "auto" and not llama.has("LLAMA_LOAD_MODE_AUTO"):
        return {}
    return {"load_mode": _enumerator("LLAMA_LOAD_MODE", mode, "--load-mode")}

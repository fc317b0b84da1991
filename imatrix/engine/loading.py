"""A loaded model and its contexts, with the defaults that llama-imatrix has."""

import os
from ctypes import Structure, addressof, c_char_p, c_float, c_void_p, create_string_buffer
from functools import cache
from typing import Any, Self

from imatrix.engine import devices, library
from imatrix.engine import options as enums
from imatrix.engine.library import llama
from imatrix.engine.options import ALL_LAYERS, EngineOptions
from imatrix.errors import EngineError, ModelError, OptionError

_KV_MEMBERS = {int: "val_i64", float: "val_f64", bool: "val_bool", str: "val_str"}  # In tag order.
_SAME_NAME_IN_CONTEXT = (
    "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", "yarn_ext_factor",
    "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip


class _TensorRule(Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


@cache
def _start_numa(strategy: str) -> None:
    llama.llama_numa_init(enums.NUMA[strategy])


def _kv_overrides(options: EngineOptions) -> Any:
    table = (llama.llama_model_kv_override * (len(options.override_kv) + 1))()
    for row, (key, value) in zip(table, options.override_kv, strict=False):
        row.key = key.encode()
        row.tag = list(_KV_MEMBERS).index(type(value))
        setattr(
            row.value, _KV_MEMBERS[type(value)], value.encode() if isinstance(value, str) else value
        )
    return table


class Model:
    """A model in this process. Closing it frees its contexts too.

    Without `repack` the CPU's weights stay in the file's own layout, in a map that processes share.
    Further keywords are fields of llama_model_params, such as `vocab_only`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: EngineOptions,
        *,
        repack: bool = False,
        nextn: bool = False,
        **fields: Any,
    ) -> None:
        self.path = os.fspath(path)
        self.options = options
        self._contexts: list[Any] = []
        available = devices.available(options)
        sharing = devices.chosen(available, options)
        rules = devices.tensor_rules(available, options)
        if options.numa:
            _start_numa(options.numa)

        # llama.cpp keeps pointers into these. Each list ends with an element of zeros.
        self._devices = (c_void_p * (len(sharing) + 1))(*(device.handle for device in sharing))
        self._rules = (_TensorRule * (len(rules) + 1))(
            *(_TensorRule(pattern.encode(), owner.buffer_handle) for pattern, owner in rules)
        )
        self._shares = (c_float * llama.llama_max_devices())(*options.tensor_split)
        self._overrides = _kv_overrides(options)

        layers = ALL_LAYERS if options.n_gpu_layers is None else options.n_gpu_layers
        params = _filled(
            llama.llama_model_default_params(),
            devices=addressof(self._devices),
            tensor_buft_overrides=addressof(self._rules) if rules else None,
            n_gpu_layers=layers if sharing else 0,
            split_mode=enums.SPLIT_MODES[options.split_mode if sharing else "layer"],
            # With split mode none, the list of devices is already down to the main one.
            main_gpu=0 if options.split_mode == "none" else options.main_gpu,
            tensor_split=self._shares,
            load_mode=enums.LOAD_MODES[options.load_mode],
            lazy_mode=enums.LAZY_MODES[options.lazy_mode],
            kv_overrides=self._overrides,
            check_tensors=options.check_tensors,
            no_host=options.no_host,
            use_extra_bufts=repack,
            load_mtp=nextn,
        )
        self._offloading = bool(sharing)
        self.pointer: Any = llama.llama_model_load_from_file(
            os.fsencode(self.path), _filled(params, **fields)
        )
        if not self.pointer:
            raise self._failure(ModelError, "llama.cpp cannot load")

    def new_context(self, size: int, threads: int, **fields: Any) -> Any:
        """A context for one sequence of `size` tokens. Keywords are llama_context_params fields."""
        options = self.options
        if fields.get("cb_eval") and self._offloading and options.split_mode == "tensor":
            # The engine raises no error, but a graph that stops at nodes then computes nonsense.
            raise OptionError("Activations cannot be read with --split-mode tensor; use layer.")
        step = min(size, options.ubatch_size or size, options.batch_size or size)
        params = _filled(
            llama.llama_context_default_params(),
            n_ctx=size,
            n_batch=size,
            n_ubatch=step if self.is_causal() else size,
            n_seq_max=1,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn_type=enums.FLASH_ATTN[options.flash_attn],
            type_k=enums.CACHE_TYPES[options.cache_type_k],
            type_v=enums.CACHE_TYPES[options.cache_type_v],
            offload_kqv=not options.no_kv_offload,
            op_offload=not options.no_op_offload,
            swa_full=False,  # The C API's default is True, the tools' is False.
        )
        for name in _SAME_NAME_IN_CONTEXT:
            if (value := getattr(options, name)) is not None:
                setattr(params, name, value)
        if options.rope_scaling:
            params.rope_scaling_type = enums.ROPE_SCALING[options.rope_scaling]
        context = llama.llama_init_from_model(self.pointer, _filled(params, **fields))
        if not context:
            raise self._failure(EngineError, f"llama.cpp cannot make a {size}-token context for")
        self._contexts.append(context)
        return context

    def free_context(self, context: Any) -> None:
        self._contexts.remove(context)
        llama.llama_free(context)

    def close(self) -> None:
        while self._contexts:
            self.free_context(self._contexts[-1])
        if self.pointer:
            llama.llama_model_free(self.pointer)
            self.pointer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def metadata(self, key: str) -> str:
        """A short scalar of the model's header as text; empty if there is none."""
        text = create_string_buffer(256)
        llama.llama_model_meta_val_str(self.pointer, key.encode(), text, len(text))
        return text.value.decode(errors="replace")

    def is_causal(self) -> bool:
        """Whether a token sees only earlier ones: it then predicts the next, and runs in steps."""
        return not (
            llama.llama_model_has_encoder(self.pointer)
            or llama.llama_model_is_diffusion(self.pointer)
            or self.metadata(f"{self.metadata('general.architecture')}.attention.causal") == "false"
        )

    def _failure(self, kind: type[Exception], action: str) -> Exception:
        cause = library.last_errors().rstrip(". \n")
        if not any(sign in cause for sign in ("allocate", "out of memory", "bad_alloc")):
            return kind(f"{action} {self.path}: {cause}.")
        remedy = "lower -ngl or -ub, or use --cpu-moe" if self._offloading else "lower -c or -ub"
        return EngineError(f"{action} {self.path}: {cause}. Memory is short: {remedy}.")


def _filled(params: Any, **fields: Any) -> Any:
    for name, value in fields.items():
        getattr(params, name)  # ctypes would take a misspelt field for a new attribute.
        setattr(params, name, value)
    return params

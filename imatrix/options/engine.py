"""How llama.cpp loads and runs a model, under llama.cpp's own names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from imatrix.errors import OptionError
from imatrix.options import engine_values as values
from imatrix.options.declaring import Group, option
from imatrix.options.values import SWITCH, choice, integer, real

SPLIT_MODES = ("none", "layer", "row", "tensor")
LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")
LAZY_MODES = ("off", "auto", "on")
FLASH_ATTN = ("auto", "off", "on")
NUMA = ("distribute", "isolate", "numactl")
ROPE_SCALING = ("none", "linear", "yarn")
CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_DENSE = r"\.ffn_(up|down|gate)\."

_FIRST_LAYERS = integer(0, 4096)  # Far above any model: each layer kept on the CPU costs a pattern.

_engine = partial(option, panel="Engine", llama="")
_gpu = partial(_engine, panel="GPU")
_position = partial(_engine, panel="Positions (default: as the model says)", results=True)


class EngineOptions(Group):
    # fmt: off
    n_gpu_layers: int | None = _gpu(
        "--n-gpu-layers -ngl N", values.LAYERS,
        "Layers to offload, or all. Default: auto, as many as fit.",
        llama="--gpu-layers $N_GPU_LAYERS")
    cpu_moe: bool = _gpu(
        "--cpu-moe -cmoe", SWITCH, "Keep all experts' weights in the CPU's memory.", False,
        llama="$CPU_MOE")
    n_cpu_moe: int = _gpu(
        "--n-cpu-moe -ncmoe N", _FIRST_LAYERS, "Keep the experts of the first N layers there.", 0,
        llama="$N_CPU_MOE")
    n_cpu_ffn: int = _gpu(
        "--n-cpu-ffn -ncffn N", _FIRST_LAYERS,
        "Keep the dense feed-forward weights of N layers there.", 0, llama="$N_CPU_FFN")
    override_tensor: Sequence[str] = _gpu(
        "--override-tensor -ot RULE", values.TENSOR_RULES,
        "PATTERN=BUFFER: where matching tensors go.", (), llama="$OVERRIDE_TENSOR")
    device: Sequence[str] = _gpu(
        "--device -dev NAMES", values.DEVICES, "Devices to use, such as CUDA0,CUDA1, or none.", (),
        llama="$DEVICE")
    split_mode: str = _gpu(
        "--split-mode -sm MODE", choice(SPLIT_MODES),
        "How devices share: layer (default), none, row or tensor.", "layer", llama="$SPLIT_MODE")
    tensor_split: Sequence[float] = _gpu(
        "--tensor-split -ts SHARES", values.PER_DEVICE,
        "Each device's share of the model, such as 3,1.", (), llama="$TENSOR_SPLIT")
    main_gpu: int = _gpu(
        "--main-gpu -mg N", integer(-1), "The one device of split mode none, from 0.", 0,
        llama="$MAIN_GPU")
    fit_target: Sequence[float] = _gpu(
        "--fit-target -fitt MIB", values.PER_DEVICE,
        "Memory that auto leaves free on each device. Default: 1024.", (1024.0,),
        llama="$FIT_TARGET")
    no_op_offload: bool = _gpu(
        "--no-op-offload", SWITCH, "Multiply the CPU's weights on the CPU, even with a GPU.", False,
        llama=None)
    no_kv_offload: bool = _gpu(
        "--no-kv-offload -nkvo", SWITCH, "Keep the attention cache in the CPU's memory.", False,
        llama=None)
    no_host: bool = _gpu(
        "--no-host", SWITCH, "Keep no weights in a GPU's pinned host memory.", False,
        llama="$NO_HOST")
    rpc: Sequence[str] = _gpu(
        "--rpc SERVER", values.SERVERS, "HOST:PORT of a llama.cpp RPC server to use as a device.",
        (), llama="$RPC")

    flash_attn: str = _engine(
        "--flash-attn -fa MODE", choice(FLASH_ATTN, "str | bool"),
        "Flash attention: auto (default), on or off.", "auto", llama="$FLASH_ATTN", results=True)
    ubatch_size: int | None = _engine(
        "--ubatch-size -ub N", integer(1),
        "Tokens computed at a time: a part of a chunk, or several chunks. Default: one chunk up to "
        "1,024 tokens, or on a GPU as many as pay.",
        llama="$UBATCH")
    batch_size: int | None = _engine(
        "--batch-size -b N", integer(1), "An upper limit on --ubatch-size.", llama="$BATCH")
    cache_type_k: str = _engine(
        "--cache-type-k -ctk TYPE", choice(CACHE_TYPES), "Type of the cached keys. Default: f16.",
        "f16", llama="$CACHE_TYPE_K", results=True)
    cache_type_v: str = _engine(
        "--cache-type-v -ctv TYPE", choice(CACHE_TYPES), "Type of the cached values. Default: f16.",
        "f16", llama="$CACHE_TYPE_V", results=True)
    override_kv: Sequence[tuple[str, Any]] = _engine(
        "--override-kv RULE", values.KV_RULES, "KEY=TYPE:VALUE, in place of the model's own value.",
        (), results=True)
    load_mode: str = _engine(
        "--load-mode -lm MODE", choice(LOAD_MODES),
        "auto (a memory map), none, mmap, mlock, mmap+mlock or dio.", "auto", llama="$LOAD_MODE")
    lazy_mode: str = _engine(
        "--lazy-mode -lzm MODE", choice(LAZY_MODES, "str | bool"),
        "Read huge embeddings on demand: auto (default), on or off.", "auto", llama="$LAZY_MODE")
    numa: str | None = _engine(
        "--numa MODE", choice(NUMA), "NUMA strategy: distribute, isolate or numactl.",
        llama="$NUMA")
    check_tensors: bool = _engine(
        "--check-tensors", SWITCH, "Refuse a model whose weights hold invalid values.", False)

    rope_scaling: str | None = _position(
        "--rope-scaling MODE", choice(ROPE_SCALING), "none, linear or yarn.",
        llama="$ROPE_SCALING_TYPE")
    rope_freq_base: float | None = _position(
        "--rope-freq-base X", real(0), "RoPE's base frequency.", llama="$ROPE_FREQ_BASE")
    rope_freq_scale: float | None = _position(
        "--rope-freq-scale X", real(0), "RoPE's frequency factor: the context grows by 1/X.",
        llama="$ROPE_FREQ_SCALE")
    yarn_orig_ctx: int | None = _position(
        "--yarn-orig-ctx N", integer(0), "YaRN's original context size.", llama="$YARN_ORIG_CTX")
    yarn_ext_factor: float | None = _position(
        "--yarn-ext-factor X", real(), "YaRN's share of extrapolation.", llama="$YARN_EXT_FACTOR")
    yarn_attn_factor: float | None = _position(
        "--yarn-attn-factor X", real(), "YaRN's factor on attention.", llama="$YARN_ATTN_FACTOR")
    yarn_beta_fast: float | None = _position(
        "--yarn-beta-fast X", real(), "YaRN's low correction dimension.", llama="$YARN_BETA_FAST")
    yarn_beta_slow: float | None = _position(
        "--yarn-beta-slow X", real(), "YaRN's high correction dimension.", llama="$YARN_BETA_SLOW")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if "none" in self.device and len(self.device) > 1:
            raise OptionError("--device takes either none or the devices to use, not both.")

    def affecting_results(self) -> dict[str, Any]:
        """Only those that were given, since there are many."""
        given = self.given()
        return {n: value for n, value in super().affecting_results().items() if n in given}

    @property
    def is_mapped(self) -> bool:
        """On the CPU and in windows. On an integrated GPU, auto otherwise reads the model whole."""
        return self.load_mode in ("auto", "mmap")

    def require_windows(self) -> None:
        """For a stage that always takes the model a window at a time."""
        if not self.is_mapped:
            raise OptionError(
                "Refining and planning stream the layers, which cannot be combined with "
                f"--load-mode {self.load_mode}; leave that out."
            )

    def on_cpu(self) -> "EngineOptions":
        return replace(self, n_gpu_layers=0, device=("none",))

    def tensor_rules(self) -> list[tuple[str, str]]:
        """(pattern, buffer name) for tensors that leave their layer. The first match wins."""
        rules = [(rule.partition("=")[0], rule.partition("=")[2]) for rule in self.override_tensor]
        if self.cpu_moe:
            rules.append((EXPERTS, "CPU"))
        for layers, pattern in ((self.n_cpu_moe, EXPERTS), (self.n_cpu_ffn, _DENSE)):
            rules += [(rf"blk\.{layer}{pattern}", "CPU") for layer in range(layers)]
        return rules

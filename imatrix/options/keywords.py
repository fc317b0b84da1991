"""The public functions' keywords, for type checkers, from `python -m scripts.commands`."""

# fmt: off

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from imatrix.options.values import FilePath
from imatrix.progress import Reporting


class _Shared0(TypedDict, total=False):
    pure: bool | None
    keep_split: bool | None


class _Shared1(TypedDict, total=False):
    tensor_type: str | Iterable[str] | Mapping[str, str] | None
    tensor_type_file: FilePath | Sequence[FilePath] | None
    output_tensor_type: str | None
    token_embedding_type: str | None
    leave_output_tensor: bool | None
    allow_requantize: bool | None


class _Shared2(TypedDict, total=False):
    split_max_size: int | str | None
    include_weights: str | Sequence[str] | None
    exclude_weights: str | Sequence[str] | None
    max_buffer_size: int | None


class _Shared3(TypedDict, total=False):
    verbose: bool | None
    llama_cpp: FilePath | None


class _Shared4(TypedDict, total=False):
    progress: Reporting | None


class _Shared5(TypedDict, total=False):
    chunks: int | None
    from_chunk: int | None
    field: str | Sequence[str] | None
    encoding: str | None
    column: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
    weight: float | None
    shuffle: bool | int | None
    max_faulty: float | None


class _Shared6(TypedDict, total=False):
    ctx_size: int | None
    parse_special: bool | None
    chat_template_file: FilePath | None


class _Shared7(TypedDict, total=False):
    process_output: bool | None
    model_draft: FilePath | None
    ppl: bool | None
    ray: str | None


class _Shared8(TypedDict, total=False):
    nextn: bool | None
    workers: int | None
    max_memory: int | str | None
    sums: str | None


class _Shared9(TypedDict, total=False):
    resume: bool | None


class _Shared10(TypedDict, total=False):
    threads: int | None
    matmul: str | None
    n_gpu_layers: int | str | None
    device: str | Sequence[str] | None
    fit_target: str | float | Sequence[float] | None
    rpc: str | Sequence[str] | None
    override_kv: str | Sequence[str] | Mapping[str, object] | None


class _Shared11(TypedDict, total=False):
    cpu_moe: bool | None
    n_cpu_moe: int | None
    n_cpu_ffn: int | None
    override_tensor: str | Sequence[str] | None
    split_mode: str | None
    tensor_split: str | float | Sequence[float] | None
    main_gpu: int | None
    no_op_offload: bool | None
    no_kv_offload: bool | None
    no_host: bool | None
    flash_attn: str | bool | None
    ubatch_size: int | None
    batch_size: int | None
    cache_type_k: str | None
    cache_type_v: str | None
    load_mode: str | None
    lazy_mode: str | bool | None
    numa: str | None
    check_tensors: bool | None
    rope_scaling: str | None
    rope_freq_base: float | None
    rope_freq_scale: float | None
    yarn_orig_ctx: int | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_fast: float | None
    yarn_beta_slow: float | None


class CollectKeywords(
    _Shared3, _Shared4, _Shared5, _Shared6, _Shared7, _Shared8, _Shared9, _Shared10, _Shared11,
    total=False
):
    output: FilePath | None
    output_format: str | None
    until_converged: bool | float | str | None
    in_file: FilePath | Sequence[FilePath] | None
    output_frequency: int | None
    save_frequency: int | None
    shard: str | tuple[int, int] | None


class CollectorKeywords(
    _Shared3, _Shared4, _Shared6, _Shared7, _Shared8, _Shared10, _Shared11, total=False
):
    pass


class CorpusKeywords(
    _Shared3, _Shared4, _Shared5, _Shared6, total=False
):
    pass


class QuantizeKeywords(
    _Shared0, _Shared1, _Shared2, _Shared3, _Shared4, _Shared5, _Shared6, _Shared8, _Shared9,
    _Shared10, total=False
):
    prune_layers: int | str | Sequence[int] | None


class PlanKeywords(
    _Shared1, _Shared3, _Shared4, _Shared5, _Shared6, _Shared8, _Shared9, _Shared10, total=False
):
    pass


class CheckKeywords(
    _Shared0, _Shared1, _Shared3, _Shared4, total=False
):
    pass


class EvaluateKeywords(
    _Shared3, _Shared4, _Shared5, _Shared6, _Shared9, _Shared10, _Shared11, total=False
):
    pass


class ReleaseKeywords(
    _Shared0, _Shared1, _Shared2, _Shared3, _Shared4, _Shared5, _Shared6, _Shared8, _Shared9,
    _Shared10, total=False
):
    pass


class DoctorKeywords(
    _Shared3, total=False
):
    pass

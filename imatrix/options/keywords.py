"""The public functions' keywords, for type checkers, from `python -m scripts.commands`."""

# fmt: off

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from imatrix.options.values import FilePath
from imatrix.progress import Reporting


class _Output(TypedDict, total=False):
    output: FilePath | None
    output_format: str | None
    in_file: FilePath | Sequence[FilePath] | None
    save_frequency: int | None


class _Shard(TypedDict, total=False):
    shard: str | tuple[int, int] | None


class _Weight(TypedDict, total=False):
    process_output: bool | None
    model_draft: FilePath | None


class _Sum(_Weight, total=False):
    ppl: bool | None
    ray: str | None


class _Calibration(TypedDict, total=False):
    nextn: bool | None
    sums: str | None


class _Length(TypedDict, total=False):
    until_converged: bool | float | str | None
    output_frequency: int | None


class _Resume(TypedDict, total=False):
    resume: bool | None


class _Context(TypedDict, total=False):
    ctx_size: int | None


class _Chunk(_Context, total=False):
    chunks: int | None
    from_chunk: int | None


class _Token(TypedDict, total=False):
    parse_special: bool | None
    chat_template_file: FilePath | None
    mmproj: FilePath | None


class _Text(_Token, total=False):
    field: str | Sequence[str] | None
    encoding: str | None
    column: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
    weight: float | None
    shuffle: bool | int | None
    max_faulty: float | None


class _Common(TypedDict, total=False):
    verbose: bool | None
    llama_cpp: FilePath | None
    progress: Reporting | None


class _Machine(TypedDict, total=False):
    threads: int | None
    workers: int | None
    max_memory: int | str | None
    matmul: str | None


class _Engine(TypedDict, total=False):
    n_gpu_layers: int | str | None
    cpu_moe: bool | None
    n_cpu_moe: int | None
    n_cpu_ffn: int | None
    override_tensor: str | Sequence[str] | None
    device: str | Sequence[str] | None
    split_mode: str | None
    tensor_split: str | float | Sequence[float] | None
    main_gpu: int | None
    fit_target: str | float | Sequence[float] | None
    no_op_offload: bool | None
    no_kv_offload: bool | None
    no_host: bool | None
    rpc: str | Sequence[str] | None
    flash_attn: str | bool | None
    ubatch_size: int | None
    batch_size: int | None
    cache_type_k: str | None
    cache_type_v: str | None
    override_kv: str | Sequence[str] | Mapping[str, object] | None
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


class _Filter(TypedDict, total=False):
    filter: str | Sequence[str] | None


class _Tensor(TypedDict, total=False):
    tensor_type: str | Iterable[str] | Mapping[str, str] | None
    tensor_type_file: FilePath | Sequence[FilePath] | None
    output_tensor_type: str | None
    token_embedding_type: str | None
    leave_output_tensor: bool | None
    allow_requantize: bool | None


class _Mixture(TypedDict, total=False):
    pure: bool | None
    keep_split: bool | None


class _Plan(TypedDict, total=False):
    fit_in: int | str | Iterable[int | str] | None
    fit_context: int | None
    as_fast_as: str | None
    sensitivities: FilePath | None
    only_types: str | Iterable[str] | None


class _File(TypedDict, total=False):
    rotate: bool | None
    split_max_size: int | str | None
    include_weights: str | Sequence[str] | None
    exclude_weights: str | Sequence[str] | None
    prune_layers: int | str | Sequence[int] | None
    max_buffer_size: int | None


class _Answer(TypedDict, total=False):
    generate: int | None


class _Release(TypedDict, total=False):
    config: FilePath | None
    sizes: str | int | Iterable[str | int] | None
    refine: bool | None
    imatrix: FilePath | None
    files: FilePath | Sequence[FilePath] | None
    test_files: FilePath | Sequence[FilePath] | None
    test_chunks: int | None
    mmproj_types: str | Iterable[str] | None
    dry_run: bool | None
    trust_remote_code: bool | None
    converter_python: FilePath | None
    upload: str | None
    keep_uploaded: bool | None
    public: bool | None
    repo: str | None
    card_template: FilePath | None


class CollectKeywords(_Output, _Shard, _Sum, _Calibration, _Length, _Resume, _Chunk, _Text, _Common,
    _Machine, _Engine):
    pass


class CollectorKeywords(_Context, _Token, _Sum, _Calibration, _Common, _Machine, _Engine):
    pass


class ActivationsKeywords(_Filter, _Weight, _Shard, _Calibration, _Chunk, _Text, _Common, _Machine,
    _Engine):
    pass


class CorpusKeywords(_Chunk, _Text, _Common):
    pass


class CheckKeywords(_Tensor, _Mixture, _Common):
    pass


class PlanKeywords(_Plan, _Tensor, _Calibration, _Resume, _Chunk, _Text, _Common, _Machine,
    _Engine):
    pass


class QuantizeKeywords(_Tensor, _Mixture, _File, _Plan, _Calibration, _Resume, _Chunk, _Text,
    _Common, _Machine, _Engine):
    pass


class EvaluateKeywords(_Answer, _Resume, _Chunk, _Text, _Common, _Machine, _Engine):
    pass


class ReleaseKeywords(_Release, _Answer, _Tensor, _Mixture, _File, _Plan, _Sum, _Calibration,
    _Length, _Resume, _Chunk, _Text, _Common, _Machine, _Engine):
    pass


class DoctorKeywords(_Common):
    pass

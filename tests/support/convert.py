"""Safetensors to GGUF for the few model families that the tests and benchmarks use, without torch.

python -m tests.support.convert FOLDER OUT.gguf [F32|F16|BF16]
"""

import base64
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import MODEL_ARCH, TokenType
from gguf.utility import SafetensorsLocal

Config = Mapping[str, Any]
Tensors = Iterator[tuple[str, np.ndarray]]

# NumPy has no bfloat16, so its bits travel as uint16.
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
}
ALWAYS_F32 = re.compile(r"ffn_gate_inp|position_embd|token_types|ssm_a$|ssm_conv1d")
# llama.cpp's name for a pre-tokenizer, by a step that tells those of these families apart.
SPLITTERS = {"Digits": "smollm", "Split": "dbrx"}
UNUSED = re.compile(r"\.attn\.bias$|position_ids|^pooler\.|EncDecAttention\.relative")


def unchanged(name: str, tensor: np.ndarray, config: Config) -> Tensors:
    yield name, tensor


def transposed(name: str, tensor: np.ndarray, config: Config) -> Tensors:
    """GPT-2 stores its blocks' matrices as (inputs, outputs)."""
    yield name, tensor.T if name.startswith("h.") else tensor


def llama_layout(name: str, tensor: np.ndarray, config: Config) -> Tensors:
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # Transformers rotates a head's first half with its second; ggml rotates neighbours.
        half = config["hidden_size"] // config["num_attention_heads"] // 2
        yield (
            name,
            tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape),
        )
    elif fused := re.fullmatch(r"model\.layers\.(\d+)\..*\.(input|output)_linear\.weight", name):
        parts = ("gate", "up") if fused[2] == "input" else ("down",)
        experts = "_exps" if tensor.ndim == 3 else ""
        for part, piece in zip(parts, np.split(tensor, len(parts), axis=-2), strict=True):
            yield f"blk.{fused[1]}.ffn_{part}{experts}.weight", piece
    else:
        yield name, tensor


@dataclass(frozen=True)
class Family:
    """`copied` and `fixed` are keyed by GGUFWriter's `add_*` methods, without the prefix."""

    architecture: MODEL_ARCH
    copied: dict[str, str]
    fixed: dict[str, Any] = field(default_factory=dict)
    layout: Callable[[str, np.ndarray, Config], Tensors] = unchanged


SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
}
LLAMA = SIZES | {
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
}
GRANITE = LLAMA | {
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
GPT2 = {
    "block_count": "n_layer",
    "context_length": "n_ctx",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "head_count": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
}
BERT = SIZES | {"layer_norm_eps": "layer_norm_eps", "token_type_count": "type_vocab_size"}
T5 = {
    "block_count": "num_layers",
    "context_length": "n_positions",
    "embedding_length": "d_model",
    "feed_forward_length": "d_ff",
    "head_count": "num_heads",
    "key_length": "d_kv",
    "value_length": "d_kv",
    "layer_norm_rms_eps": "layer_norm_epsilon",
    "relative_attn_buckets_count": "relative_attention_num_buckets",
    "decoder_start_token_id": "decoder_start_token_id",
}
BERT_FIXED = {"causal_attention": False, "pooling_type": gguf.PoolingType.MEAN}
T5_FIXED = {"add_space_prefix": True, "remove_extra_whitespaces": True}

FAMILIES = {
    "llama": Family(MODEL_ARCH.LLAMA, LLAMA, layout=llama_layout),
    "granite": Family(MODEL_ARCH.GRANITE, GRANITE, layout=llama_layout),
    "granitemoe": Family(MODEL_ARCH.GRANITE_MOE, GRANITE | EXPERTS, layout=llama_layout),
    # Only those without Mamba layers or experts, which llama.cpp takes for plain Granites.
    "granitemoehybrid": Family(MODEL_ARCH.GRANITE, GRANITE, layout=llama_layout),
    "gpt2": Family(MODEL_ARCH.GPT2, GPT2, layout=transposed),
    "bert": Family(MODEL_ARCH.BERT, BERT, BERT_FIXED),
    "t5": Family(MODEL_ARCH.T5, T5, T5_FIXED),
}


def convert(folder: Path, output: Path, weight_type: str = "F16", name: str | None = None) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    if "n_embd" in config:
        config["n_inner"] = config.get("n_inner") or 4 * config["n_embd"]
    family = FAMILIES[config["model_type"]]
    settings = {key: config[source] for key, source in family.copied.items()} | family.fixed

    writer = gguf.GGUFWriter(output, gguf.MODEL_ARCH_NAMES[family.architecture])
    add_settings(writer, {"name": name or folder.name} | settings)
    add_vocabulary(writer, folder, config["vocab_size"])
    names = gguf.get_tensor_name_map(family.architecture, settings["block_count"])
    tensors = (
        (names[old.rpartition(".")[0]] + "." + old.rpartition(".")[2], tensor)
        for stored in read_tensors(folder)
        for old, tensor in family.layout(*stored, config)
    )
    write(writer, tensors, weight_type)


def read_tensors(folder: Path) -> Tensors:
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in SafetensorsLocal(file).tensors.items():
            if not UNUSED.search(name):
                yield name, tensor.mmap_bytes().view(DTYPES[tensor.dtype]).reshape(tensor.shape)


def add_settings(writer: gguf.GGUFWriter, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        getattr(writer, f"add_{key}")(value)


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):
        ids = {text: index for index, (text, _) in enumerate(vocabulary)}
        charsmap = base64.b64decode(tokenizer["normalizer"]["precompiled_charsmap"])
        scores = [score for _, score in vocabulary] + [-1e4] * (size - len(vocabulary))
        settings = {"tokenizer_model": "t5", "token_scores": scores}
        settings["precompiled_charsmap"] = charsmap
    elif tokenizer["model"].get("type") == "WordPiece":
        # WordPiece marks the pieces that go on with a word; llama.cpp marks those that start one.
        ids = {
            text[2:] if text.startswith("##") else f"▁{text}": index
            for text, index in vocabulary.items()
        }
        settings = {"tokenizer_model": "bert"}
    else:
        ids = vocabulary
        steps = tokenizer["pre_tokenizer"].get("pretokenizers", ())
        known = (SPLITTERS[step["type"]] for step in steps if step["type"] in SPLITTERS)
        settings = {"tokenizer_model": "gpt2", "tokenizer_pre": next(known, "gpt-2")}

    tokens = [(f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    for text, index in ids.items():
        tokens[index] = text, TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    if (unknown := tokenizer["model"].get("unk_id")) is not None:
        tokens[unknown] = tokens[unknown][0], TokenType.UNKNOWN
    texts, kinds = zip(*tokens, strict=True)
    add_settings(writer, settings | {"token_list": texts, "token_types": kinds})
    gguf.SpecialVocab(folder, "merges" in tokenizer["model"], n_vocab=size).add_to_gguf(writer)


def write(
    writer: gguf.GGUFWriter, tensors: Iterable[tuple[str, np.ndarray]], weight_type: str
) -> None:
    """Finishes a model's file, with its matrices as `weight_type` where llama.cpp allows it."""
    writer.add_file_type(FILE_TYPES[weight_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in tensors:
        wanted = "F32" if tensor.ndim == 1 or ALWAYS_F32.search(name) else weight_type
        writer.add_tensor(name, cast(tensor, wanted), raw_dtype=gguf.GGMLQuantizationType[wanted])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def cast(tensor: np.ndarray, wanted: str) -> np.ndarray:
    tensor = np.ascontiguousarray(tensor)
    if tensor.dtype == DTYPES[wanted]:
        return tensor
    if tensor.dtype == DTYPES["BF16"]:
        tensor = gguf.dequantize(tensor.view(np.uint8), gguf.GGMLQuantizationType.BF16)
    return gguf.quantize(tensor.astype(np.float32), gguf.GGMLQuantizationType[wanted])


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    convert(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])

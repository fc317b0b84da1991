"""The models that a benchmark can be given, by file or by name."""

import argparse
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tests.support import convert, random_models, real_models

RANDOM = "dense", "moe", "mla", "mamba"
_DEEPSEEK = re.compile(r"deepseek-([1-9][0-9]*)")

# DeepSeek-V3's shapes.
WIDTH = 7168
INNER = 2048
HEADS = 128
USED = 8
FEED_FORWARD = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}


def add_argument(parser: argparse.ArgumentParser, default: Sequence[str]) -> None:
    kinds = (
        f"a GGUF file, a real model such as smollm2-bf16, a tiny one of {', '.join(RANDOM)}, or "
        f"deepseek-N for one random layer of DeepSeek-V3 with N experts ({' '.join(default)})"
    )
    parser.add_argument(
        "models", nargs="*", type=_known, default=list(default), metavar="MODEL", help=kinds
    )


def _known(name: str) -> str:
    if name in RANDOM or name in real_models.NAMES:
        return name
    if _DEEPSEEK.fullmatch(name) or Path(name).is_file():
        return name
    names = ", ".join(real_models.NAMES + RANDOM)
    raise argparse.ArgumentTypeError(f"{name} is no file, and none of {names}, deepseek-N")


def find(name: str, scratch: Path) -> Path:
    """The model's file, in the page cache for all contenders alike. A random one is made now."""
    made = scratch / f"{name}.gguf"
    if name in real_models.NAMES:
        path = real_models.prepare(name)
    elif name in RANDOM:
        path = getattr(random_models, name)(made, weight_type="BF16")
    elif match := _DEEPSEEK.fullmatch(name):
        path = _deepseek_layer(made, int(match[1]))
    else:
        path = Path(name).absolute()
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    return path


def _stack(
    folder: Path, experts: int, shape: tuple[int, int], random: np.random.Generator
) -> np.memmap:
    """The experts of one tensor in BF16. They wait in a nameless file, as memory is too small."""
    with tempfile.TemporaryFile(dir=folder) as file:
        weights = np.memmap(file, convert.DTYPES["BF16"], "w+", shape=(experts, *shape))
    for expert in weights:
        expert[:] = random_models.truncated(random_models.random_weights(random, shape))
    return weights


def _deepseek_layer(path: Path, experts: int) -> Path:
    sizes = {"head_count": HEADS, "head_count_kv": 1, "q_lora_rank": 1536, "kv_lora_rank": 512}
    sizes |= {"key_length": 576, "value_length": 512, "rope_dimension_count": 64}
    sizes |= {"key_length_mla": 192, "value_length_mla": 128, "leading_dense_block_count": 0}
    sizes |= {"expert_count": experts, "expert_used_count": min(USED, experts)}
    sizes |= {"expert_shared_count": 1}
    sizes |= {"expert_feed_forward_length": INNER, "expert_weights_scale": 1.0}
    shapes = {
        "attn_q_a": (1536, WIDTH),
        "attn_q_a_norm": (1536,),
        "attn_q_b": (HEADS * 192, 1536),
        "attn_kv_a_mqa": (576, WIDTH),
        "attn_kv_a_norm": (512,),
        "attn_k_b": (HEADS, 512, 128),
        "attn_v_b": (HEADS, 128, 512),
        "attn_output": (WIDTH, HEADS * 128),
        "ffn_gate_inp": (experts, WIDTH),
    }
    shapes |= {f"{name}_shexp": shape for name, shape in FEED_FORWARD.items()}

    def add_experts(tensors: dict[str, np.ndarray]) -> None:
        random = np.random.default_rng(1)
        for name, shape in FEED_FORWARD.items():
            tensors[f"blk.0.{name}_exps.weight"] = _stack(path.parent, experts, shape, random)

    options = {"weight_type": "BF16", "width": WIDTH, "layers": 1, "alter": add_experts}
    return random_models.build(path, "deepseek2", sizes, lambda _: shapes, **options)

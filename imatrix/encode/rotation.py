"""Turns a model's weights so that llama.cpp must turn their inputs, which evens out the columns.

A weight W becomes W D H, where D is a diagonal of signs, and H a Hadamard matrix for each block of
columns. llama.cpp multiplies it by H D x, and an adapter still by x. The keys and the lists of what
can be turned are those of `load_hparams_hadamard` in its src/llama-model.cpp.
"""

import functools
import hashlib
import math
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.formats.model import EMBEDDINGS, OUTPUT, ModelHeader

PREFIX = "prism.hadamard."
VERSION = f"{PREFIX}version"
NEEDS = "quantize.rotated.needs"
#: A build that knows no rotation ignores the keys, and would write nonsense. Old builds refuse a
#: model with this tensor. It scales an FP8 cache, and holds the default of 1.
GUARD = "blk.0.attn_k.k_scale"

_LARGEST_BLOCK = 1024  # CUDA, Metal and Vulkan have kernels for it.
_BATCH = 512  # Tokens, by llama.cpp's default.
_IN_A_LAYER = re.compile(
    r"blk\.(\d+)\.(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_gate_up_exps"
    r"|ffn_(gate|up|down)(_exps|_shexp)?)\.weight"
)

Floats = NDArray[np.float32]
Value = bytes | int | tuple[str, ...] | tuple[int, ...]


class Rotation(NamedTuple):
    block: int
    widths: dict[str, int]  # Of each weight that is turned.

    @classmethod
    def of(cls, model: ModelHeader) -> "Rotation":
        # llama.cpp loads a NextN layer only on request, and would then miss its weights.
        layers = model.number("block_count") - model.number("nextn_predict_layers")
        found = filter(None, map(_IN_A_LAYER.fullmatch, model.tensors))
        names = [match[0] for match in found if int(match[1]) < layers]
        widths = {name: model.tensors[name].shape[0] for name in (*names, *model.head_names)}
        return cls(math.gcd(_LARGEST_BLOCK, *widths.values()), widths)

    def keys(self) -> dict[str, Value]:
        widths = sorted(set(self.widths.values()))
        is_tied = OUTPUT not in self.widths
        keys: dict[str, Value] = {
            "version": 2 if is_tied else 1,
            "block_size": self.block,
            "transform": b"normalized-sylvester-walsh-hadamard",
            "axis": b"input-last-dimension",
            "sign_mode": b"explicit",
            "sign_widths": tuple(widths),
            "sign_values": tuple(int(sign) for width in widths for sign in _signs(width)),
            "weight_names": tuple(name for name in self.widths if name not in EMBEDDINGS),
        }
        if is_tied:  # Rows that are looked up are turned back.
            keys |= {"tied_output": True, "inverse_weight_names": EMBEDDINGS[:1]}
        needs = b"a llama.cpp that reads prism.hadamard, such as that of quantize.refined.build"
        return {PREFIX + key: value for key, value in keys.items()} | {NEEDS: needs}

    @property
    def added_bytes(self) -> int:
        """To a file, at most."""
        names = sum(8 + len(name) for name in self.widths)
        return 4 * sum(set(self.widths.values())) + names + 1024

    @property
    def added_memory(self) -> int:
        """That llama.cpp takes for H and D, and at most for a batch's turned inputs."""
        widths = set(self.widths.values())
        return 4 * (self.block**2 + sum(widths) + 2 * _BATCH * max(widths))


def turned(block: int, values: Floats) -> Floats:
    """Some rows. H is the Kronecker product of two smaller ones, which are quicker."""
    inner = min(block, 32)
    squares = (values * _signs(values.shape[1])).reshape(-1, inner) @ _hadamard(inner)
    squares = _hadamard(block // inner) @ squares.reshape(-1, block // inner, inner)
    return np.asarray(squares.reshape(values.shape) / np.float32(math.sqrt(block)))


@functools.cache
def _signs(width: int) -> Floats:
    """As good as random, and the same in every release."""
    data = np.frombuffer(hashlib.shake_128(str(width).encode()).digest(width), np.uint8)
    return np.where(data & 1, np.float32(-1), np.float32(1))


@functools.cache
def _hadamard(size: int) -> Floats:
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = _hadamard(size // 2)
    return np.block([[half, half], [half, -half]])

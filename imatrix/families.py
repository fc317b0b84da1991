"""The types that a plan chooses from, and the stock mixtures that it is held against."""

import math
from collections.abc import Mapping

from imatrix.ggml_types import BLOCKS, FILE_TYPES, TENSOR_TYPES

PROBE = "Q4_0"  # Quick to encode, and its blocks of 32 fit nearly every row.

# Rows that do not divide into blocks of 256 take these, in every family.
_LEGACY = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_K = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
#: llama-quantize wants an imatrix entry for these, and the embeddings and the head may have none.
NEEDING_ENTRIES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")
CODEBOOKS = (*NEEDING_ENTRIES, "IQ3_S")
_I = (*CODEBOOKS, "IQ4_XS", "IQ4_NL")
ALL = (*_LEGACY, *_K, *_I)
BY_NAME = {"K-quants": (*_K, *_LEGACY), "I-quants": (*_I, "Q8_0"), "legacy": _LEGACY}

MIXTURES = (
    "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K", "IQ3_XXS", "IQ3_XS",
    "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "Q4_0", "IQ4_NL", "Q4_K_S", "Q4_K_M",
    "Q4_1", "Q5_0", "Q5_K_S", "Q5_K_M", "Q5_1", "Q6_K", "Q8_0",
)  # fmt: skip

#: The time that a weight takes while a token is generated, measured with AVX2 where Q4_K takes 1.
USUAL_TIMES = {
    "Q4_0": 1.0, "Q4_1": 1.45, "Q5_0": 1.75, "Q5_1": 1.8, "Q8_0": 1.65,
    "Q2_K": 0.85, "Q3_K": 1.2, "Q4_K": 1.0, "Q5_K": 1.45, "Q6_K": 1.4,
    "IQ1_S": 1.85, "IQ1_M": 2.1, "IQ2_XXS": 2.0, "IQ2_XS": 2.2, "IQ2_S": 1.9, "IQ3_XXS": 2.65,
    "IQ3_S": 3.3, "IQ4_XS": 1.3, "IQ4_NL": 1.0,
}  # fmt: skip

_NEAR = 1.15  # Q4_K_M has up to about so many times the bits of Q4_K.


def fits(kind: str, columns: int) -> bool:
    return not columns % BLOCKS[TENSOR_TYPES[kind]][0]


def nbytes(kind: str, weights: int) -> int:
    values, size = BLOCKS[TENSOR_TYPES[kind]]
    return weights // values * size


def bits(kind: str) -> float:
    values, size = BLOCKS[TENSOR_TYPES[kind]]
    return 8 * size / values


def nearest_file_type(weights: Mapping[str, int], bits_per_weight: float) -> str:
    """For a file with so many weights in each type: the commonest type with about its bits."""
    file_types = {name.removesuffix("_MOE"): name for name in FILE_TYPES}

    def remoteness(kind: str) -> tuple[float, int, float]:
        distance = abs(math.log(bits(kind) / bits_per_weight))
        return max(distance, math.log(_NEAR)), -weights.get(kind, 0), distance

    candidates = [kind for kind in (*ALL, *weights) if kind in file_types]
    return file_types[min(candidates, key=remoteness)]

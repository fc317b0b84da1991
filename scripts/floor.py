"""The least time that collecting could take: the needed products at this machine's best speed."""

import math
import re
import time

import numpy as np

from imatrix.formats.model import ModelHeader


def flops_per_token(model: ModelHeader) -> int:
    """Operations in the blocks' weight products that some entry depends on.

    That leaves out attention's own products, the output head, and the last layer's ffn_down, of
    which only the input is wanted.
    """

    def setting(key: str) -> int:
        return model.metadata[f"{model.architecture}.{key}"]

    dead = f"blk.{setting('block_count') - 1}.ffn_down"
    weights = 0
    for name, tensor in model.tensors.items():
        columns, rows, *stack = tensor.shape
        if re.fullmatch(r"blk\..*\.weight", name) and rows > 1 and not name.startswith(dead):
            matrices = setting("expert_used_count") if "_exps." in name else math.prod(stack)
            weights += columns * rows * matrices
    return 2 * weights


def peak_flops(seconds: float = 2.0, size: int = 2048) -> float:
    """The best rate of a large float32 product by NumPy's BLAS, which uses every core."""
    left, right = np.random.default_rng(0).random((2, size, size), dtype=np.float32)
    product = np.empty_like(left)
    best, end = math.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        np.matmul(left, right, out=product)
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best

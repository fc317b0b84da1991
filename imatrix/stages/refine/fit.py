"""Fits a weight to its inputs.

A weight that ends a block gets those of the model as quantized so far. These inputs x̃ are not the
original's x, so before it is rounded the weight W is shifted by the matrix that best gives, from x̃,
what its result would otherwise lack. If it writes to the residual stream this is the stream's whole
drift, and otherwise W (x − x̃). The idea is that of Qronos (arXiv:2505.11695) and QEP
(arXiv:2504.09629).

The correlations must then be those of x̃. With those of x, the shift overshoots wherever the errors
are louder than the original, and that can ruin a model.
"""

from collections.abc import Set
from typing import NamedTuple

import numpy as np

from imatrix.analysis.coverage import RARE_ROWS
from imatrix.encode.jobs import FEW_ROWS, STRETCH, Bytes, Codec, Encode, Floats, Tools
from imatrix.ggml_types import BLOCKS
from imatrix.pipeline.observations import Observations


def shifted(weights: Floats, shift: Floats, bits: float) -> Floats:
    """No row moves much further than rounding to so many `bits` would move it.

    A weight that does little on the calibration text would otherwise grow without limit to make up
    for the others, and ruin a text on which it does much. The further a shift is beyond the
    limit, the less of it is taken. Trained models seldom reach the limit.
    """
    share = min(max(STRETCH * 1.6 * 2**-bits, 1 / 8), 1 / 2)
    most = share * np.linalg.norm(weights, axis=1)
    lengths = np.linalg.norm(shift, axis=1)
    factors = np.divide(most, lengths, out=np.ones_like(most), where=lengths > most)
    return np.asarray(weights + shift * factors[:, None] ** 3, np.float32)


class Fit(NamedTuple):
    """A `Rounding` for weights with these inputs. Each expert or head is fitted by itself."""

    inputs: Observations
    matmul: str = "narrow"
    device: str | None = None

    def prepare(self, matrix: int, size: int, kinds: Set[int], tools: Tools) -> Encode | str:
        from imatrix.encode import gptq  # It loads llama.cpp, which only a worker may do.

        inputs = self.inputs
        count = inputs.count(matrix)
        if count < RARE_ROWS:
            return FEW_ROWS
        products = tools.products(lambda: inputs.batches(matrix))
        lacks = inputs.lacks()
        sums = None
        if lacks:  # Much of factoring takes one thread, which leaves the others for these.
            sums = tools.meanwhile(lambda: tools.products(lambda: inputs.batches(matrix, lacks)))
        feedback = gptq.prepare(products, count, size, tools.subtract)
        del products
        blocks = {kind: gptq.diagonal_blocks(feedback, kind) for kind in kinds}
        shift = None
        if sums:
            shift = gptq.shift(feedback, sums.result(), tools.subtract)
            shift *= count / (count + shift.shape[1])  # With few rows, much of it is chance.

        def encode(weights: Floats, codec: Codec, rows: slice) -> Bytes:
            if shift is not None:
                bits = 8 * BLOCKS[codec.kind][1] / codec.size
                moves = shift[rows] if lacks == "drift" else weights @ shift
                weights = shifted(weights, moves, bits)
            return gptq.quantize(weights, feedback, codec, blocks[codec.kind])

        return encode

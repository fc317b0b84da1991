"""Fits a weight to the inputs that it gets in the model as quantized so far.

Those inputs x̃ are not the original's x, so before it is rounded the weight W is shifted by the
matrix that best gives, from x̃, what its result would otherwise lack. For a weight that writes to
the residual stream this is the stream's whole drift, and for any other W (x − x̃). The idea is that
of Qronos (arXiv:2505.11695) and QEP (arXiv:2504.09629).

The correlations are those of x, so that models of several types share them and their factors.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from imatrix.analysis.coverage import RARE_ROWS
from imatrix.encode import gptq
from imatrix.encode.jobs import FEW_ROWS, Bytes, Codec, Encode, Fitted, Floats, Tools
from imatrix.engine.abi.blocks import row_bytes
from imatrix.pipeline.observations import Observations


def shifted(weights: Floats, shift: Floats, bits: float) -> Floats:
    """No row moves much further than rounding to so many `bits` would move it.

    A weight that does little on the calibration text would otherwise grow without limit to make up
    for the others, and ruin a text on which it does much. The further a shift is beyond the
    limit, the less of it is taken. Trained models seldom reach the limit.
    """
    share = min(max(gptq.STRETCH * 1.6 * 2**-bits, 1 / 8), 1 / 2)
    most = share * np.linalg.norm(weights, axis=1)
    lengths = np.linalg.norm(shift, axis=1)
    factors = np.divide(most, lengths, out=np.ones_like(most), where=lengths > most)
    return np.asarray(weights + shift * factors[:, None] ** 3, np.float32)


class Fit(NamedTuple):
    """A `Rounding` for weights with these inputs. Each expert or head is fitted by itself."""

    original: Observations
    variants: Sequence[Observations] = ()  # The same inputs in each model as quantized so far.
    matmul: str = "narrow"
    device: str | None = None

    def prepare(self, matrix: int, size: int, tools: Tools) -> Fitted | str:
        count = self.original.count(matrix)
        if count < RARE_ROWS:
            return FEW_ROWS
        products = tools.products(lambda: self.original.batches(matrix))
        feedback = gptq.prepare(products, count, size, tools.subtract)
        del products
        blocks = functools.cache(functools.partial(gptq.diagonal_blocks, feedback))

        def fitted(variant: int | None, kinds: Iterable[int]) -> Encode:
            within = {kind: blocks(kind) for kind in kinds}
            lacks = None
            if variant is not None:
                tools.wait()
                inputs = self.variants[variant]
                lacks = inputs.lacks() if inputs.count(matrix) else None
            if lacks:
                sums = tools.products(lambda: inputs.batches(matrix, lacks))
                shift = gptq.shift(feedback, sums, tools.subtract)
                shift *= count / (count + shift.shape[1])  # With few rows, much of it is chance.

            def encode(weights: Floats, codec: Codec, rows: slice) -> Bytes:
                if lacks:
                    bits = 8 * row_bytes(codec.kind, codec.size) / codec.size
                    moves = shift[rows] if lacks == "drift" else weights @ shift
                    weights = shifted(weights, moves, bits)
                return gptq.quantize(weights, feedback, codec, within[codec.kind])

            return encode

        return fitted

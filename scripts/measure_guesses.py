"""Which stand-in for an expert that was never seen quantizes it best?

Each of some well-seen experts is hidden in turn and quantized under every guess. Its error is then
weighted by its true importance, and given as a multiple of the error that the truth itself leaves.

    python -m scripts.measure_guesses IMATRIX [MODEL]
"""

import argparse
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np

from imatrix.engine.abi.library import llama
from imatrix.formats.imatrices import load
from imatrix.formats.model import read_model
from imatrix.matrix import Place
from imatrix.tools.fix import guess_from
from tests.support.real_models import prepare

TYPES = ("IQ2_XS", "Q2_K", "Q3_K", "Q4_K")
WELL_SEEN = 400  # Rows of activations, so that the truth is known to about a tenth.
ROWS = 32  # Of each expert's matrix: its rows are quantized independently.
GUESSES = {
    "ones": lambda others: np.ones(others.shape[1]),
    "mean": lambda others: others.mean(axis=0),
    "median": lambda others: np.median(others, axis=0),
    "geometric mean": lambda others: np.exp(np.log(others + 1e-30).mean(axis=0)),
    "--fix": guess_from,
}


def squared_error(weights, type_name, importance):
    """Of each column, after quantizing with `importance`."""
    kind = gguf.GGMLQuantizationType[type_name]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    importance = importance.astype(np.float32)
    llama.ggml_quantize_chunk(
        kind, weights.ctypes.data, blocks.ctypes.data, 0, *weights.shape, importance.ctypes.data
    )
    return ((weights - gguf.dequantize(blocks, kind)) ** 2).sum(axis=0)


def expert_rows(tensor, expert):
    expert_bytes = tensor.nbytes // tensor.shape[2]
    raw = np.fromfile(
        tensor.path,
        np.uint8,
        expert_bytes // tensor.shape[1] * ROWS,
        offset=tensor.offset + expert * expert_bytes,
    )
    return gguf.dequantize(raw.reshape(ROWS, -1), gguf.GGMLQuantizationType(tensor.type))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imatrix", type=Path)
    parser.add_argument("model", type=Path, nargs="?", help="default: Granite")
    arguments = parser.parse_args()
    matrix = load(arguments.imatrix)
    tensors = read_model(arguments.model or prepare("granite-bf16")).tensors
    random = np.random.default_rng(0)

    ratios = defaultdict(list)
    for name, entry in matrix.items():
        well_seen = np.flatnonzero(entry.counts >= WELL_SEEN)
        if not entry.has_experts or not well_seen.size:
            continue
        for expert in random.permutation(well_seen)[:2]:
            truth = entry.importance[expert]
            siblings = (entry.counts > 0) & (np.arange(entry.matrices) != expert)
            weights = expert_rows(tensors[name], expert)
            for type_name in TYPES:
                least = squared_error(weights, type_name, truth) @ truth
                for label, guess in GUESSES.items():
                    error = squared_error(weights, type_name, guess(entry.importance[siblings]))
                    ratios[Place.of(name).kind, type_name, label].append(error @ truth / least)

    print("| Tensor | Type | Experts | " + " | ".join(GUESSES) + " |")
    print("|---|---|" + "---:|" * (len(GUESSES) + 1))
    for kind, type_name in sorted({key[:2] for key in ratios}):
        samples = [ratios[kind, type_name, label] for label in GUESSES]
        means = " | ".join(f"{np.exp(np.log(sample).mean()):.3f}" for sample in samples)
        print(f"| {kind} | {type_name} | {len(samples[0])} | {means} |")


if __name__ == "__main__":
    main()

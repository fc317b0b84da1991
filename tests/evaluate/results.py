"""Small runs, and results that no run made."""

import random

from imatrix.evaluation.scores import Evaluation, Score

SMALL = {"ctx_size": 64, "chunks": 5, "threads": 1}


def evaluation(models):
    """From each model's path, bytes and divergence."""
    scores = [Score(path, int(size), kld, kld / 19, perplexity=12.5) for path, size, kld in models]
    base = Score("base.bin", 16 * 10**9, 0, perplexity=12, perplexity_error=0.3)
    return Evaluation(base, scores, [], 8, 512, 2040, 1, "base-bf16.gguf", ["wiki.txt"])


def ladder():
    """25 models as two publishers would ship them, several of nearly one size."""
    bits = {"IQ2_XS": 2.6, "IQ2_M": 2.9, "Q2_K": 3.2, "IQ3_XXS": 3.3, "IQ3_M": 3.8, "Q3_K_S": 3.7}
    bits |= {"Q3_K_M": 4, "Q3_K_L": 4.3, "IQ4_XS": 4.4, "IQ4_NL": 4.65, "Q4_0": 4.65, "Q4_1": 5.1}
    bits |= {"Q4_K_S": 4.7, "Q4_K_M": 4.9, "Q4_K_L": 5.3, "Q5_K_S": 5.6, "Q5_K_M": 5.7}
    bits |= {"Q6_K": 6.6, "Q6_K_L": 6.8, "Q8_0": 8.5}
    names = [("ann", kind) for kind in bits] + [("bo", kind) for kind in list(bits)[9:14]]
    spread = random.Random(0).uniform
    return [
        (
            f"hf://{who}/M-GGUF/Model-3.1-8B-{k}.gguf",
            bits[k] * 1e9,
            9 / 3.2 ** bits[k] * spread(1, 1.3),
        )
        for who, k in names
    ]

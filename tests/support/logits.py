"""The logits that a `Predictor` hands out in steps, as one array."""

import numpy as np


def scored_logits(predictor, tokens, threads):
    steps = []
    predictor.run(tokens, threads, lambda logits: steps.append(logits.copy()))
    return np.concatenate(steps)

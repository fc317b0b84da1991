"""Each stage does one job for a model, and knows nothing of the others."""

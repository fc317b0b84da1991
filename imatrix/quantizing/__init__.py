"""A model and its sums to a quantized model, and how good that is."""

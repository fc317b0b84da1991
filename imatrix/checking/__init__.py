"""Whether an imatrix will quantize a model well, and mending one that will not."""

"""Token chunks to sums: the run, its workers and its checkpoints."""

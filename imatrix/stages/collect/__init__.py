"""`collect` and `Collector`: the consumers that make an imatrix of the loop's sums."""

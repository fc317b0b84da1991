"""The benchmarks behind `scripts/benchmark NAME`: a file for each, and the harness they share."""

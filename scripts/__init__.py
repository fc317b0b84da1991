"""Tools for maintainers: set-up, the demo, the benchmarks, and checks of other platforms."""

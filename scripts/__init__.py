"""Development tools: set-up, the demo, the benchmark, and the models and peer that they need."""

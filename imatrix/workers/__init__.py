"""Processes that do the work, here or on a Ray cluster, and the cores and memory they get."""

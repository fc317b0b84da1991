"""Hands the rows that a model's weights are multiplied by to the caller's own program."""

"""Chooses a type for each tensor, for the best model of a size."""

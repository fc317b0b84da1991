"""Chooses a type for each tensor by measurement, to make the best model of a given size."""

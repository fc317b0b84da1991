"""Tensor types, the files that they go into, and the roundings that fill them."""

"""Bytes to and from an Imatrix, a model's header, and safe writing."""

"""Conversations: read from records, and written by a model's chat template."""

"""Rounds each weight so that it makes up for the errors before it."""

"""Measures how much each tensor's error moves a model's output."""

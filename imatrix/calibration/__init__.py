"""The one loop: chunks go through windows of a model, and their sums to a consumer."""

"""What an evaluation has found, and its tables, its chart and its page."""

"""What stays on disk: outputs, unfinished work, and the keys by which it is known again."""

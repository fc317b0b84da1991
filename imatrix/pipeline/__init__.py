"""The one way to run a model: a session, its two drivers, and its streams."""

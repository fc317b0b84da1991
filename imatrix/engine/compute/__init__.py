"""Our own arithmetic in the engine's place, and the choice between the two."""

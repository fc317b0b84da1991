"""Files to documents to token chunks."""

"""Sources to documents to chunks of tokens."""

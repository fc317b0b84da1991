"""Each workflow joins stages into a command."""

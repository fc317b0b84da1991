"""What an importance matrix says: statistics, coverage and suspect data."""

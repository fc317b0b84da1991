"""The commands that make no model: they inspect, compare, mend and diagnose."""

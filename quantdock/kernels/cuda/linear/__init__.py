"""Products with one packed weight."""

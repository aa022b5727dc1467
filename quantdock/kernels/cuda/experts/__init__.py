"""A layer of packed experts."""

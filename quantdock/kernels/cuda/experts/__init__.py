"""Products with a layer of packed experts."""

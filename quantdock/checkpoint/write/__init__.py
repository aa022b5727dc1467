"""From layers to a finished folder."""

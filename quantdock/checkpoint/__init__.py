"""Model folders, in and out. Nothing is imported here, so that reading a config needs no torch."""

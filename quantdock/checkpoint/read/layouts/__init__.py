"""Layers that a file names, cuts or orders otherwise than Transformers' class does."""

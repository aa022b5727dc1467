"""Experts that live in host memory, and the cache of them on a GPU. It knows only bytes."""

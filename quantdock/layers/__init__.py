"""Modules that hold packed weights, and the custom operators that they call."""

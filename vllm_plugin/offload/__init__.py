"""Experts in host memory: the setting, each rank's share, and what the server reports."""

"""Text to calibrate on and to score."""

"""Whether a model fits a machine, and how. It reads no weights, and seldom needs torch."""

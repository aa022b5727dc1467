"""Loading packed weights through vLLM's own weight stream."""

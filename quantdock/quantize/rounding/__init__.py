"""From one matrix to its codes."""

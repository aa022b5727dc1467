"""Large batches on Hopper, in 16 bits or rounded to 8."""

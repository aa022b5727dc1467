"""quantdock inside text-generation-inference 3.x. Importing this package imports nothing else."""

"""The model that is being quantized: its anatomy, its blocks and their inputs."""

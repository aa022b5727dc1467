"""RotorQuant for the KV cache, on any device. Nothing here imports torch, so the CLI may ask."""

CACHE_BITS = {"rotorquant4": 4, "rotorquant3": 3, "rotorquant2": 2}
RECENT_TOKENS = 32  # that a query reads from 8-bit copies, its own included

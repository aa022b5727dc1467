"""The low-bit KV cache."""


def register() -> None:
    """Called in every process of every engine."""

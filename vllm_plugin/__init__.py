"""quantdock's vLLM plugin."""


def register() -> None:
    """The ``vllm.general_plugins`` entry point, which runs in every process of every engine."""

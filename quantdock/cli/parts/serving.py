"""The command that serves a model, as every other command prints it."""

import shlex
from pathlib import Path


def serve_command(model: str | Path, *flags: str) -> str:
    """On loopback: vLLM's own default listens on every address, with no key."""
    name = f"./{model}" if str(model).startswith("-") else str(model)
    return shlex.join(["vllm", "serve", name, "--host", "127.0.0.1", *flags])

"""The commands that we print, in a form that runs when it is pasted."""

import os
import shlex
from pathlib import Path


def argument(model: str | Path) -> str:
    """A shell leaves a quoted ~ alone, and a leading dash would make a flag."""
    name = os.path.expanduser(model)
    return f"./{name}" if name.startswith("-") else name


def reading_flags(
    revision: str | None = None, zero_points: str | None = None, trust_remote_code: bool = False
) -> list[str]:
    """What the next command needs to read the model as this one did."""
    flags = ["--revision", revision] if revision else []
    flags += ["--zero-points", zero_points] if zero_points else []
    return [*flags, "--trust-remote-code"] if trust_remote_code else flags


def own_command(name: str, model: str | Path, *flags: str) -> str:
    return shlex.join(["quantdock", name, argument(model), *flags])


def serve_command(model: str | Path, *flags: str) -> str:
    """On loopback: vLLM's own default listens on every address, with no key."""
    return shlex.join(["vllm", "serve", argument(model), "--host", "127.0.0.1", *flags])

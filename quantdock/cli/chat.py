"""``quantdock chat``."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from quantdock.cli.parts.checks import find_model
from quantdock.cli.parts.options import (
    Model,
    Revision,
    RunDtype,
    TrustRemoteCode,
    ZeroPoints,
    tokens_option,
)

EXAMPLES = ["chat my-model", 'chat my-model --prompt "Hello"']


def chat(
    model: Model,
    prompt: Annotated[
        str | None, typer.Option(help="Answer this message and stop.", metavar="TEXT")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.", metavar="TEXT")] = None,
    max_new_tokens: Annotated[int, tokens_option("The longest answer.", 1)] = 128,
    dtype: RunDtype = None,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Talk to a model, with no server. It answers greedily."""
    find_model(model, revision)

    from quantdock.cli.parts.generation import Conversation, Generator

    generator = Generator(model, revision, trust_remote_code, dtype=dtype, zero_points=zero_points)
    conversation = Conversation(generator, system)
    for message in _typed_lines() if prompt is None else [prompt]:
        print(conversation.answer(message, max_new_tokens), flush=True)


def _typed_lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - gives input() its editing keys

        print("Type a message, or press Ctrl-D to leave.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (line := input("> " if is_typed else "")).strip():
                yield line

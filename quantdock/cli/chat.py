"""``quantdock chat``."""

from typing import Annotated

import typer

from quantdock.cli.options import Dtype, Model, Revision, TrustRemoteCode, ZeroPoints


def chat(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The user's message.", show_default=False)],
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    dtype: Annotated[
        Dtype | None, typer.Option(help="float32 on a CPU, the model's own on a GPU, unless given.")
    ] = None,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer one prompt greedily, with no server."""
    from quantdock.modeling.generation import Generator

    generator = Generator(
        model,
        dtype=dtype and dtype.value,
        revision=revision,
        zero_points=zero_points,
        trust_remote_code=trust_remote_code,
    )
    print(generator.answer(prompt, system, max_new_tokens))

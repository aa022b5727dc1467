"""``quantdock convert``."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated

import typer

from quantdock.cli.parts.checks import check_output, find_model
from quantdock.cli.parts.options import (
    Dtype,
    Model,
    Output,
    Overwrite,
    RepoId,
    Revision,
    ZeroPoints,
)
from quantdock.errors import QuantdockError

EXAMPLES = [
    "convert my-model --to compressed-tensors -o my-model-ct --verify",
    "convert my-model --to dense -o my-model-dense",
]
SAMPLE_PROMPT = "The capital of France is"


class OutputFormat(StrEnum):
    dense = "dense"
    gptq = "gptq"
    gptq_v2 = "gptq_v2"
    awq = "awq"
    marlin = "marlin"
    compressed_tensors = "compressed-tensors"


def _progress(names: Sequence[str], description: str) -> Iterable[str]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(names, description, console=console, disable=not console.is_terminal)


def convert(
    source: Model,
    to: Annotated[OutputFormat, typer.Option(case_sensitive=False, help="The format to write.")],
    output: Output,
    dtype: Annotated[
        Dtype | None, typer.Option(help="For dense output; the model's own unless given.")
    ] = None,
    mixed_widths: Annotated[
        bool,
        typer.Option(
            "--mixed-widths",
            help="For compressed-tensors: keep each layer's width, for vLLM. Stock Transformers "
            "cannot load most such files.",
        ),
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read the output back and compare it.")
    ] = False,
    generate: Annotated[
        bool, typer.Option("--generate", help="Print a sample from the output.")
    ] = False,
    repo_id: RepoId = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
) -> None:
    """Rewrite a checkpoint in another format, without changing a weight."""
    if dtype is not None and to is not OutputFormat.dense:
        raise QuantdockError(f"--dtype is for --to dense; {to} keeps every tensor as it is")
    if mixed_widths and to is not OutputFormat.compressed_tensors:
        raise QuantdockError("--mixed-widths is for --to compressed-tensors")
    check_output(output, overwrite, find_model(source, revision, needs_config=False), repo_id)

    import torch

    from quantdock.checkpoint.read.reader import Checkpoint
    from quantdock.checkpoint.write.card import hub_name_of
    from quantdock.checkpoint.write.model_files import left_out, locate_whole, some_of
    from quantdock.checkpoint.write.one_scheme import written_bits
    from quantdock.modeling.conversion import convert_model

    checkpoint = Checkpoint(locate_whole(source, revision), zero_points=zero_points)
    convert_model(
        checkpoint,
        to.value,
        output,
        dtype=getattr(torch, dtype) if dtype else None,
        mixed_widths=mixed_widths,
        overwrite=overwrite,
        verify=verify,
        progress=_progress,
        hub_name=hub_name_of(source),
        repo_id=repo_id,
    )
    verified = " and verified it" if verify else ""
    print(f"Wrote {output} as {to}{verified}, from {checkpoint.describe()}")
    widths = {written_bits(layer.bits) for layer in checkpoint.layers.values()}
    if to is OutputFormat.compressed_tensors and len(widths) > 1 and not mixed_widths:
        print(
            f"Every layer now takes {max(widths)} bits, as stock Transformers needs one width; "
            "for vLLM, --mixed-widths keeps the size"
        )
    weights = {header.path for header in checkpoint.files.headers.values()}
    if names := left_out(checkpoint.folder, weights):
        print(f"Left out, as loading does not need them: {some_of(names)}")
    if generate:
        from quantdock.cli.parts.generation import Generator

        generator = Generator(output, zero_points="auto")
        print(SAMPLE_PROMPT + generator.complete(SAMPLE_PROMPT, max_new_tokens=24))

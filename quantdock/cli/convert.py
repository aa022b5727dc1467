"""``quantdock convert``."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer

from quantdock.cli.checks import check_output, find_model
from quantdock.cli.options import Dtype, Model, Output, Overwrite, RepoId, Revision, ZeroPoints
from quantdock.errors import QuantdockError

EXAMPLES = [
    "convert my-model --to compressed-tensors -o my-model-ct --verify",
    "convert my-model --to dense --dtype bfloat16 -o my-model-dense",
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


def _stacks(checkpoint: Any) -> list[Any]:
    """Only the model's class knows whether Transformers reads its dense experts one by one."""
    if not any(".experts." in name for name in checkpoint.layers):
        return []
    from quantdock.checkpoint.read.skeleton import empty_model
    from quantdock.modeling.placement import dense_stacks

    try:
        return dense_stacks(empty_model(checkpoint.folder), checkpoint)
    except QuantdockError:  # one that Transformers does not know keeps the names that it has
        return []


def convert(
    source: Model,
    to: Annotated[OutputFormat, typer.Option(case_sensitive=False, help="The format to write.")],
    output: Output,
    dtype: Annotated[
        Dtype | None, typer.Option(help="For dense output; float16 unless given.")
    ] = None,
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
    check_output(output, overwrite, find_model(source, revision, needs_config=False), repo_id)

    import torch

    from quantdock.checkpoint.read.reader import Checkpoint
    from quantdock.checkpoint.write import convert as conversion
    from quantdock.checkpoint.write.card import hub_name_of
    from quantdock.checkpoint.write.companions import left_out, locate_whole, some_of

    checkpoint = Checkpoint(locate_whole(source, revision), zero_points=zero_points)
    conversion.convert(
        checkpoint,
        to.value,
        output,
        dtype=getattr(torch, dtype or Dtype.float16),
        overwrite=overwrite,
        verify=verify,
        progress=_progress,
        hub_name=hub_name_of(source),
        repo_id=repo_id,
        stacks=_stacks(checkpoint) if to is OutputFormat.dense else (),
    )
    print(f"Wrote {output} as {to}{' and verified it' * verify}, from {checkpoint.describe()}")
    weights = {header.path for header in checkpoint.files.headers.values()}
    if names := left_out(checkpoint.folder, weights):
        print(f"Left out, as loading does not need them: {some_of(names)}")
    if generate:
        from quantdock.modeling.generation import Generator

        generator = Generator(output, zero_points="auto")
        print(SAMPLE_PROMPT + generator.complete(SAMPLE_PROMPT, max_new_tokens=24))

"""``quantdock distill``."""

from typing import Annotated

import typer

from quantdock.cli.parts.allocator import grow_gpu_memory_in_place
from quantdock.cli.parts.checks import check_output, find_model
from quantdock.cli.parts.options import (
    Columns,
    Device,
    Model,
    Output,
    Overwrite,
    RepoId,
    Revision,
    TrustRemoteCode,
    ZeroPoints,
    tokens_option,
)

EXAMPLES = [
    "distill my-gptq-model --original my-run -o my-model",
    "distill my-gptq-model --original my-run --tokens 16M --calibration train.jsonl -o my-model",
]


def distill(
    model: Model,
    original: Annotated[
        str,
        typer.Option(help="The model that it was made from.", metavar="MODEL", show_default=False),
    ],
    output: Output,
    tokens: Annotated[
        int | None,
        tokens_option("To train on, such as 500k; on a GPU, 1M to 4M unless given.", 0, 1000),
    ] = None,
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            help="Text to mix with the original's own, as `quantize` reads it.", metavar="SOURCE"
        ),
    ] = None,
    columns: Columns = None,
    device: Device = None,
    repo_id: RepoId = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Train a packed model to predict as its original does, in the same format and size."""
    from quantdock.quantize.data.text import sources_of

    grow_gpu_memory_in_place()
    texts = sources_of(calibration or [], columns or [])
    for found in find_model(model, revision), find_model(original):
        check_output(output, overwrite, found, repo_id)
    for text in texts:
        text.check()

    from quantdock.cli.parts.progress import progress_bars
    from quantdock.quantize.distillation.run import distil_folder
    from quantdock.quantize.recipe import Recipe

    with progress_bars() as progress:
        lines = distil_folder(
            model,
            original,
            output,
            Recipe(distill=tokens),
            calibration=texts,
            overwrite=overwrite,
            repo_id=repo_id,
            revision=revision,
            zero_points=zero_points,
            device=device,
            trust_remote_code=trust_remote_code,
            progress=progress,
        )
    if lines:
        print(f"Wrote {output}", *lines, sep="\n")

"""``quantdock quantize``."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from quantdock.checkpoint.companions import some_of
from quantdock.cli.checks import check_output, find_model
from quantdock.cli.options import (
    Column,
    Model,
    Output,
    Overwrite,
    RepoId,
    Revision,
    TrustRemoteCode,
)
from quantdock.errors import QuantdockError

EXAMPLES = [
    "quantize my-run --calibration train.jsonl -o my-model",
    "quantize HuggingFaceTB/SmolLM2-135M-Instruct --recipe quick -o smol",
]


def quantize(
    model: Model,
    output: Output,
    method: Annotated[
        str | None,
        typer.Option(help="omniquant (the default), rotorquant, awq or rtn.", metavar="NAME"),
    ] = None,
    bits: Annotated[
        int | None, typer.Option(help="2, 3, 4 (the default) or 8.", metavar="N")
    ] = None,
    group_size: Annotated[
        int | None,
        typer.Option(help="Inputs that share a scale: 128 unless given; -1 for all.", metavar="N"),
    ] = None,
    symmetric: Annotated[
        bool, typer.Option("--symmetric", help="One fixed zero point, as Marlin needs.")
    ] = False,
    rotation: Annotated[
        str | None,
        typer.Option(
            help="RotorQuant's: butterfly (the default), rotor, quaternion or planar.",
            metavar="NAME",
        ),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            help="A file or folder of text, chats or tables, or hf:NAME[:CONFIG[:SPLIT]]. "
            "Without it the model writes its own text.",
            metavar="SOURCE",
        ),
    ] = None,
    column: Column = None,
    samples: Annotated[
        int | None,
        typer.Option(help="Calibration windows; by default 32, more for wide models.", metavar="N"),
    ] = None,
    recipe: Annotated[
        Path | None,
        typer.Option(
            help="quick, thorough, paper, mixed, marlin or a YAML file; flags win over it.",
            metavar="NAME",
        ),
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(
            help="Apply upstream's omni_parameters.pth and train nothing.", metavar="FILE"
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="cpu, cuda or cuda:N; the GPU if there is one.", metavar="NAME"),
    ] = None,
    repo_id: RepoId = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Quantize a dense model, one block at a time. Run it again to resume a stopped run."""
    from quantdock.quantize.text import TextSource

    if column is not None and calibration is None:
        raise QuantdockError("--column names a column of --calibration: give that too")
    if replay is not None and not replay.expanduser().is_file():
        raise QuantdockError(f"{replay}: no such file")
    text = None if calibration is None else TextSource(calibration, column)
    check_output(output, overwrite, find_model(model, revision), repo_id)

    from quantdock.quantize.recipe import load_recipe

    settings = load_recipe(
        recipe,
        method=method and method.lower(),
        bits=bits,
        group_size=group_size,
        symmetric=symmetric or None,
        rotation=rotation and rotation.lower(),
        samples=samples,
    )
    if text:
        text.check()

    from quantdock.cli.progress import progress_bars
    from quantdock.quantize import driver

    with progress_bars() as progress:
        report = driver.quantize(
            model,
            output,
            settings,
            calibration=text,
            replay=replay and replay.expanduser(),
            revision=revision,
            device=device,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
            repo_id=repo_id,
            progress=progress,
        )
    print(f"Wrote {output}", *report.lines(), sep="\n")
    if report.left_out:
        print(f"Left out, as loading does not need them: {some_of(report.left_out)}")
    folder = str(output if not str(output).startswith("-") else output.absolute())
    print(f"Serve it with: {shlex.join(['vllm', 'serve', folder, '--host', '127.0.0.1'])}")

"""``quantdock quantize``."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from quantdock.checkpoint.store.files import locate
from quantdock.checkpoint.write.model_files import some_of
from quantdock.cli.parts.allocator import grow_gpu_memory_in_place
from quantdock.cli.parts.checks import check_output, find_model, has_weights
from quantdock.cli.parts.commands import argument, reading_flags, serve_command
from quantdock.cli.parts.options import (
    Columns,
    Device,
    Model,
    Overwrite,
    RepoId,
    Revision,
    TrustRemoteCode,
    ZeroPoints,
)
from quantdock.errors import QuantdockError

EXAMPLES = [
    "quantize my-run --calibration train.jsonl -o my-model",
    "quantize my-run --size 4.5GB --dry-run",
    "quantize HuggingFaceTB/SmolLM2-135M-Instruct --recipe quick -o smol",
    "quantize my-run --target vllm --size 6GB -o for-stock-vllm",
]
_NAMES = "method", "target", "rotation", "codebook"
_WITHOUT_TARGET = (
    "This model is for an engine that has quantdock. For one that has not, add "
    "--target vllm, transformers or tgi."
)


def quantize(
    context: typer.Context,
    model: Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder to write.", metavar="FOLDER")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(help="omniquant (the default), rotorquant, awq or rtn.", metavar="NAME"),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="vllm, transformers or tgi: write what that engine loads without quantdock.",
            metavar="ENGINE",
        ),
    ] = None,
    bits: Annotated[
        float | None,
        typer.Option(
            help="2, 3, 4 (the default) or 8; or an average, such as 3.5, for the best mix.",
            metavar="N",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            help="The best mix of widths that fits, such as 75MB or 8GiB.", metavar="BYTES"
        ),
    ] = None,
    head_bits: Annotated[
        int | None, typer.Option(help="Pack the output head too: 2, 3, 4 or 8.", metavar="N")
    ] = None,
    embedding_bits: Annotated[
        int | None, typer.Option(help="Pack the embedding too: 2, 3, 4 or 8.", metavar="N")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the widths and the size, and write nothing.")
    ] = False,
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
    codebook: Annotated[
        str | None,
        typer.Option(
            help="RotorQuant's: lloyd-max (the default), or trellis, which takes longer to make "
            "and is smaller and better.",
            metavar="NAME",
        ),
    ] = None,
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            help="A file or folder of text, chats or tables, or hf:NAME[:CONFIG[:SPLIT]]. "
            "Repeat it to mix several. Without it the model writes its own text.",
            metavar="SOURCE",
        ),
    ] = None,
    columns: Columns = None,
    samples: Annotated[
        int | None,
        typer.Option(
            help="Calibration windows; by default 32, more on a GPU or for wide models.",
            metavar="N",
        ),
    ] = None,
    distill: Annotated[
        str | None,
        typer.Option(
            help="After rounding, train on this many tokens to predict as the original does, such "
            "as 4M. By default a GPU does, and a CPU does not; 0 turns it off.",
            metavar="TOKENS",
        ),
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
    device: Device = None,
    allow_damage: Annotated[
        bool, typer.Option("--allow-damage", help="Write the model even if rounding destroyed it.")
    ] = False,
    repo_id: RepoId = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Quantize a model, one block at a time. Run it again to resume a stopped run."""
    from quantdock.quantize.data.text import sources_of

    if output is None and not dry_run:
        raise typer.BadParameter("name the folder to write.", param_hint="'--output' / '-o'")
    if replay is not None and not replay.expanduser().is_file():
        raise QuantdockError(f"{replay}: no such file")
    grow_gpu_memory_in_place()
    texts = sources_of(calibration or [], columns or [])
    if output is not None and not dry_run:
        check_output(output, overwrite, find_model(model, revision), repo_id)

    from quantdock.quantize.recipe import Recipe
    from quantdock.quantize.recipe_file import load_recipe
    from quantdock.quantize.sizing.stock import check_settings, stock_of

    flags = {key: value for key, value in context.params.items() if key in Recipe.model_fields}
    flags |= {key: flags[key].lower() for key in _NAMES if flags[key]}
    settings = load_recipe(recipe, **flags | {"symmetric": symmetric or None})
    check_settings(settings, replay is not None)
    for text in texts:
        text.check()

    from quantdock.cli.parts.estimate import estimate
    from quantdock.cli.parts.progress import progress_bars
    from quantdock.quantize import driver
    from quantdock.quantize.sizing.choices import check_widths

    check_widths(settings, [])
    if dry_run and not has_weights(model, revision):
        _print_lines(estimate(model, revision, settings, trust_remote_code))
        return
    progress, stock = progress_bars(), stock_of(settings)
    run = driver.Run(
        model,
        settings,
        calibration=texts,
        replay=replay and replay.expanduser(),
        revision=revision,
        zero_points=zero_points,
        device=device,
        trust_remote_code=trust_remote_code,
        progress=progress,
    )
    if not stock:
        _print_lines([_WITHOUT_TARGET])
    locate(model, revision)  # under our own bars, the hub's would be drawn again and again
    with progress:
        if dry_run or output is None:
            _print_lines(run.dry_run())
            return
        report = run.quantize(output, overwrite, repo_id, _print_lines, allow_damage)
    print(f"Wrote {output}", *report.lines(), sep="\n")
    if report.left_out:
        print(f"Left out, as loading does not need them: {some_of(report.left_out)}")
    refusals = report.refusals_of_engines_alone
    if stock and (reason := refusals.get(stock.title)):
        raise QuantdockError(f"{output} was written, but it needs quantdock after all: {reason}")
    if not stock and (needing := [engine for engine, reason in refusals.items() if reason]):
        flags_for = " or ".join(f"--target {engine.lower()}" for engine in needing)
        print(f"For a model that loads without quantdock, add {flags_for}")
    if not report.damage:
        print(_how_to_use(argument(output), settings.target, trust_remote_code))


def _how_to_use(output: str, target: str | None, trust_remote_code: bool) -> str:
    if target == "transformers":
        trusting = ", trust_remote_code=True" if trust_remote_code else ""
        call = f"AutoModelForCausalLM.from_pretrained({output!r}{trusting})"
        return f"With compressed-tensors installed, load it by: {call}"
    flags = reading_flags(trust_remote_code=trust_remote_code)
    if target == "tgi":
        command = ["text-generation-launcher", f"--model-id={output}", "--hostname", "127.0.0.1"]
        return f"Serve it with: {shlex.join(command + flags)}"
    return f"Serve it with: {serve_command(output, *flags)}"


def _print_lines(lines: list[str]) -> None:
    print(*lines, sep="\n", flush=True)

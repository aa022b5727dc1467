"""``quantdock inspect``."""

import json
from typing import Annotated, Any

import typer

from quantdock.cli.parts.checks import find_model, has_weights
from quantdock.cli.parts.commands import reading_flags, serve_command
from quantdock.cli.parts.options import AsJson, Model, Revision, ZeroPoints
from quantdock.errors import QuantdockError

EXAMPLES = ["inspect my-model", "inspect google/gemma-2-9b-it --capability 7.5"]


def inspect(
    source: Model,
    capability: Annotated[
        str | None,
        typer.Option(
            help="Print the dtype, attention and kernel for such a GPU (7.5 is a T4) instead.",
            metavar="X.Y",
        ),
    ] = None,
    as_json: AsJson = False,
    revision: Revision = None,
    zero_points: ZeroPoints = None,
) -> None:
    """Check a checkpoint, and show what it is and how it would be served."""
    if capability is not None:
        _show_plan(source, revision, zero_points, capability, as_json)
        return
    find_model(source, revision, needs_config=False)

    import torch

    from quantdock.checkpoint.read.reader import Checkpoint
    from quantdock.cli.parts.summary import summarize

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    summary = summarize(Checkpoint(source, revision, zero_points), device)
    flags = reading_flags(revision)
    summary["serve"] = serve_command(source, *flags)
    if zero_points:  # which only we would heed
        command = serve_command(source, *flags, "--quantization", "quantdock")
        summary["serve"] = f"QUANTDOCK_ZERO_POINTS={zero_points} {command}"
    print(json.dumps(summary, indent=2) if as_json else _as_text(summary))


def _as_text(summary: dict[str, Any]) -> str:
    from quantdock.memory import size_text

    rows = {"format": summary["description"], "size": size_text(summary["total_bytes"])}
    if summary["format"] != "dense":
        rows["size"] += f", {summary['saving']:.0%} less than with 16-bit layers"
        rows["parts"] = (
            f"{size_text(summary['packed_bytes'])} in {summary['packed_layers']} packed layers, "
            f"{size_text(summary['dense_bytes'])} dense"
        )
        rows["bits per weight"] = f"{summary['bits_per_weight']:.2f} in the packed layers"
        rows["kernel"] = f"{summary['kernel']} (on {summary['device']})"
        for engine, reason in summary["needs_quantdock"].items():
            rows[engine] = f"needs quantdock, as {reason}" if reason else "can load it alone"
        if not summary["needs_quantdock"].get("vLLM"):
            rows["kernel"] += " with --quantization quantdock; on a GPU vLLM otherwise uses its own"
    rows["serve"] = summary["serve"]
    return "\n".join(f"{label + ':':<17}{value}" for label, value in rows.items())


def _show_plan(
    source: str, revision: str | None, zero_points: str | None, capability: str, as_json: bool
) -> None:
    from importlib.metadata import entry_points

    from quantdock.checkpoint.read.reader import Checkpoint
    from quantdock.checkpoint.store.files import locate, read_config
    from quantdock.cli.parts.summary import kernel_on

    folder = locate(source, revision, weights=False)
    if not (config := read_config(folder)):
        raise QuantdockError(f"{source} has no config.json to plan from")
    # The engine's adapter knows what the engine offers; the core does not.
    plan = entry_points(group="quantdock.planners")["vllm"].load()(config, capability)
    stored = Checkpoint(folder, zero_points=zero_points) if has_weights(source, revision) else None
    kernel, reason = kernel_on(folder, stored, capability, plan.dtype)
    if as_json:
        print(json.dumps(vars(plan) | {"kernel": kernel, "kernel_reason": reason}, indent=2))
    else:
        print(plan, f"kernel {kernel or 'none'}: {reason}", sep="\n")

"""The ``quantdock`` command. Each command imports torch itself, so that ``--help`` is instant."""

import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from quantdock import __version__
from quantdock.cli import (
    bench,
    chat,
    convert,
    distill,
    doctor,
    evaluate,
    harness,
    inspect,
    plan,
    quantize,
)
from quantdock.cli.parts.quiet import hush_imports
from quantdock.errors import CheckpointWarning, QuantdockError


def _examples(commands: list[str]) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  quantdock {command}" for command in commands)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich takes longer to import than all the rest
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples([each.EXAMPLES[0] for each in (plan, quantize, evaluate, chat)]),
)
app.command(epilog=_examples(plan.EXAMPLES))(plan.plan)
app.command(epilog=_examples(quantize.EXAMPLES))(quantize.quantize)
app.command(epilog=_examples(distill.EXAMPLES))(distill.distill)
app.command(epilog=_examples(convert.EXAMPLES))(convert.convert)
app.command(epilog=_examples(inspect.EXAMPLES))(inspect.inspect)
app.command("eval", epilog=_examples(evaluate.EXAMPLES))(evaluate.evaluate)
app.command(epilog=_examples(harness.EXAMPLES), context_settings=harness.SETTINGS)(harness.lm_eval)
app.command(epilog=_examples(chat.EXAMPLES))(chat.chat)
app.command(epilog=_examples(bench.EXAMPLES))(bench.bench)
app.command(epilog=_examples(doctor.EXAMPLES))(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"quantdock {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Plan, quantize, judge and measure low-bit models."""


def _report(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    hush_imports()
    show_warning = warnings.showwarning

    def show(message: Any, category: type[Warning], *details: Any) -> None:
        if issubclass(category, CheckpointWarning):
            _report("warning", message)
        else:
            show_warning(message, category, *details)

    # As an exception, so that unfinished output is removed. Under nohup, a hang-up stays ignored.
    handlers = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            app(arguments, prog_name="quantdock")
    except (QuantdockError, OSError) as error:
        _report("error", error)
        sys.exit(1)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)

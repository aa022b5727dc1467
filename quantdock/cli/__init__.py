"""The ``quantdock`` command. Each command imports torch itself, so that ``--help`` is instant."""

import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from quantdock import __version__
from quantdock.cli.chat import chat
from quantdock.cli.convert import convert
from quantdock.cli.evaluate import evaluate
from quantdock.cli.inspect import inspect
from quantdock.cli.quantize import quantize
from quantdock.errors import CheckpointWarning, QuantdockError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(quantize)
app.command()(convert)
app.command()(inspect)
app.command("eval")(evaluate)
app.command()(chat)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"quantdock {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Quantize, convert, inspect and try low-bit models."""


def _report(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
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

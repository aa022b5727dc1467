"""The shard's ``serve`` command, with our methods added."""

import sys
from collections.abc import Callable
from enum import Enum
from typing import Any, Optional

from quantdock.errors import QuantdockError
from tgi_layers.methods import OUR_METHODS
from tgi_layers.server import named_arguments

_METHODS_THAT_MAY_BE_OURS = (*OUR_METHODS, "awq", "gptq", "marlin")


def serve(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from tgi_layers.shard import startup  # takes seconds, and TGI's other commands do not need it

    arguments = named_arguments(original, args, kwargs)
    quantize, dtype = arguments["quantize"] and arguments["quantize"].value, None
    if arguments["dtype"] and quantize in _METHODS_THAT_MAY_BE_OURS:
        dtype, arguments["dtype"] = arguments["dtype"].value, None
    try:
        with startup.serving(arguments["model_id"], arguments["revision"], quantize, dtype):
            return original(**arguments)
    except QuantdockError as error:
        sys.exit(f"quantdock: {error}")


def register(cli: Any) -> None:
    """Typer holds the function that it was given, and reads the choices from its annotations."""
    values = [*(member.value for member in cli.Quantization), *OUR_METHODS]
    methods = Enum("Quantization", {value: value for value in values}, type=str)  # type: ignore[misc]
    cli.serve.__annotations__["quantize"] = Optional[methods]  # noqa: UP045 - for older typers
    for command in cli.app.registered_commands:
        if command.callback is cli.serve.__wrapped__:
            command.callback = cli.serve

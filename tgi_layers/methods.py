"""The methods that we add to ``--quantize``, and the ones that TGI has."""

import os

from quantdock.errors import QuantdockError

METHOD_VARIABLE = "QUANTDOCK_TGI_QUANTIZE"  # gets our methods past the launcher's closed list

ANY_FORMAT = "quantdock"  # the others each insist on one family of formats
OUR_METHODS = ("omniquant", "rotorquant", "awq-ipex", ANY_FORMAT)
TGI_METHODS = (
    "awq",
    "bitsandbytes",
    "bitsandbytes-fp4",
    "bitsandbytes-nf4",
    "compressed-tensors",
    "eetq",
    "exl2",
    "fp8",
    "gptq",
    "marlin",
)


def our_method(value: str | None) -> str | None:
    """The usual spelling of one of our methods, or None for anything else."""
    name = (value or "").strip().lower().replace("_", "-")
    return name if name in OUR_METHODS else None


def method_from_environment() -> str | None:
    value = os.environ.get(METHOD_VARIABLE)
    if value and our_method(value) is None:
        raise QuantdockError(f"{METHOD_VARIABLE} is {value!r}: choose {', '.join(OUR_METHODS)}")
    return our_method(value)

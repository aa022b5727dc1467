"""The ``--quantize`` values that we add, and the ones that TGI has."""

from quantdock.errors import QuantdockError

METHOD_VARIABLE = "QUANTDOCK_TGI_QUANTIZE"  # gets our values past the launcher's closed list

OUR_VALUES = ("omniquant", "rotorquant", "awq-ipex")
TGI_VALUES = (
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
    return name if name in OUR_VALUES else None


def required_method(value: str) -> str:
    if (method := our_method(value)) is None:
        raise QuantdockError(f"{METHOD_VARIABLE} is {value!r}: choose {', '.join(OUR_VALUES)}")
    return method

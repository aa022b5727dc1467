"""``quant_method: exl3``, as ExLlamaV3 and GPTQModel write it. Widths are each layer's own."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field

from quantdock.checkpoint.config.dialects.description import Description, Section
from quantdock.checkpoint.config.names import HEAD
from quantdock.checkpoint.config.rules import Rule
from quantdock.checkpoint.config.settings import MisreadFormat, Word

_CODEBOOKS = ("3inst", "mcg", "mul1")

Width = Annotated[float, Field(ge=1, le=16)]  # an average, and 16 stands for dense


class _Stored(BaseModel):
    stored_tensors: dict[str, Any] = {}


class _Config(Section):
    harmless = frozenset(
        {"version", "calibration", "out_scales", "original_quantization_config", "mtp_bits"}
        # From GPTQModel, which writes them for every method.
        | {"method", "format", "checkpoint_format", "group_size", "desc_act", "sym", "lm_head"}
        | {"dynamic", "meta"}
    )

    bits: Width = 4
    head_bits: Width = 16
    codebook: Word = _CODEBOOKS[0]
    tensor_storage: dict[str, _Stored] = Field(default_factory=dict)
    rotation: Any = None
    adapter: Any = None


def read(stated: Mapping[str, Any], origin: str) -> Description:
    config = _Config.read(stated, origin)
    if config.codebook not in _CODEBOOKS:
        raise MisreadFormat(
            f"{origin}: the codebook {config.codebook!r} is not supported; known: "
            + ", ".join(_CODEBOOKS)
        )
    for name in "rotation", "adapter":
        if getattr(config, name):
            raise MisreadFormat(
                f"{origin}: {name} changes the weights at run time, which quantdock does not "
                "apply: run the model on GPTQModel's own kernels"
            )
    codebooks = {"": config.codebook}
    for layer, entry in config.tensor_storage.items():
        if f"{layer}.trellis" in entry.stored_tensors:
            listed = (each for each in _CODEBOOKS if f"{layer}.{each}" in entry.stored_tensors)
            codebooks[layer] = next(listed, _CODEBOOKS[0])
    head = Rule(f".*{HEAD}", skip=config.head_bits > 8, bits=round(config.head_bits))
    rules = head, Rule("", bits=min(8, round(config.bits)))
    return Description("exl3", rules, codebooks=codebooks, unknown=tuple(config.unknown()))

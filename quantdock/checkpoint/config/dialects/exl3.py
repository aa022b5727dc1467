"""``quant_method: exl3``, as ExLlamaV3 and GPTQModel write it. Widths are each layer's own."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, Field

from quantdock.checkpoint.config.names import HEAD
from quantdock.checkpoint.config.rules import DENSE_EMBEDDINGS, Rule
from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.config.section import Configs, Section, Word, report_unknown
from quantdock.checkpoint.config.spec import Spec
from quantdock.errors import MisreadFormat

_CODEBOOKS = ("3inst", "mcg", "mul1")

Width = Annotated[float, Field(ge=1, le=16)]  # an average, and 16 stands for dense


class _Stored(BaseModel):
    stored_tensors: dict[str, Any] = {}


class _Config(Section):
    harmless = frozenset(
        {"version", "calibration", "out_scales", "original_quantization_config", "mtp_bits"}
        | {"vision_bits"}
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


def read(configs: Configs) -> Spec:
    config, origin = _Config.read(configs), " and ".join(configs)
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
    report_unknown([config], origin)
    usual, rules = Scheme(min(8, round(config.bits)), codebook=config.codebook), []
    for layer, entry in config.tensor_storage.items():
        listed = (each for each in _CODEBOOKS if f"{layer}.{each}" in entry.stored_tensors)
        codebook = next(listed, _CODEBOOKS[0])
        if f"{layer}.trellis" in entry.stored_tensors and codebook != config.codebook:
            rules.append(Rule(f"{re.escape(layer)}$", usual._replace(codebook=codebook)))
    head = None if config.head_bits > 8 else usual._replace(bits=round(config.head_bits))
    rules += [Rule(f".*{HEAD}", head), DENSE_EMBEDDINGS, Rule("", usual)]
    return Spec("exl3", "exl3", sym=True, rules=tuple(rules))

"""One reader for each vocabulary in which a config can be written. Each gives a ``Spec``."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from quantdock.checkpoint.config.dialects import (
    auto_round,
    compressed_tensors,
    exl3,
    fp8,
    gptq,
    modelopt,
    mxfp4,
)
from quantdock.checkpoint.config.section import Configs, as_word
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.store.gguf import LABEL

# By quant_method. GPTQ's vocabulary serves several methods, and configs that name none.
READERS: dict[str, Callable[[Configs], Spec]] = {
    "compressed_tensors": compressed_tensors.read,
    "auto_round": auto_round.read,
    "fp8": fp8.read,
    "exl3": exl3.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
    LABEL: lambda _: Spec("gguf", LABEL),  # each tensor names its own type
}
TITLES = {"compressed_tensors": "compressed-tensors", "auto_round": "AutoRound", "fp8": "FP8"}
_OTHER_NAMES = {
    **dict.fromkeys(["intel/auto_round", "autoround"], "auto_round"),
    "gpt_oss_mxfp4": "mxfp4",  # vLLM's
}


def read(configs: Configs) -> Spec:
    label = next(filter(None, map(label_of, configs.values())), None)
    return READERS[label](configs) if label else gptq.read(configs)


def label_of(config: Any) -> str | None:
    """The key of ``READERS`` that a config's ``quant_method`` names, if any."""
    for key, value in config.items() if isinstance(config, Mapping) else ():
        if as_word(key) == "quant_method" and value:
            word = re.sub(r"^modelopt_\w+", "modelopt", str(as_word(value)))
            return word if word in READERS else _OTHER_NAMES.get(word)
    return "modelopt" if modelopt.names_an_algorithm(config) else None

"""Configs with a vocabulary of their own, one file each. GPTQ's and its kin's is ``settings``."""

from collections.abc import Callable, Mapping
from typing import Any

from quantdock.checkpoint.config.dialects import auto_round, compressed_tensors, exl3, fp8
from quantdock.checkpoint.config.dialects.description import Description
from quantdock.checkpoint.config.settings import as_word

READERS: dict[str, Callable[[Mapping[str, Any], str], Description]] = {
    "compressed_tensors": compressed_tensors.read,
    "auto_round": auto_round.read,
    "fp8": fp8.read,
    "exl3": exl3.read,
}
TITLES = {"compressed_tensors": "compressed-tensors", "auto_round": "AutoRound", "fp8": "FP8"}
_OLDER_NAMES = {"intel/auto_round": "auto_round", "autoround": "auto_round"}


def label_of(config: Any) -> str | None:
    """The key of ``READERS`` that a config's ``quant_method`` names, if any."""
    for key, value in config.items() if isinstance(config, Mapping) else ():
        if as_word(key) == "quant_method":
            word = str(as_word(value))
            return word if word in READERS else _OLDER_NAMES.get(word)
    return None

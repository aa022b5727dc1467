"""``quant_method: fp8``, as DeepSeek, Qwen and AutoFP8 write it."""

import re
from typing import Any

from pydantic import PositiveInt

from quantdock.checkpoint.config.rules import DENSE_EMBEDDINGS, DENSE_HEAD, Rule, checked_rules
from quantdock.checkpoint.config.scheme import FP8_BY_CHANNEL, FP8_BY_TENSOR, fp8_by_block
from quantdock.checkpoint.config.section import Configs, Names, Section, Word, report_unknown
from quantdock.checkpoint.config.spec import Spec
from quantdock.errors import UnsupportedFormat


class _Config(Section):
    harmless = frozenset(
        {"scale_fmt", "dequantize", "modules_to_convert", "weight_per_tensor", "act_per_tensor"}
        # From AutoRound, which repeats the above in its own words.
        | {"bits", "group_size", "sym", "data_type", "packing_format", "extra_config"}
        | {"act_bits", "act_data_type", "act_group_size", "act_sym", "act_dynamic"}
    )

    fmt: Word = "e4m3"
    activation_scheme: Word = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    ignored_layers: Names = ()
    modules_to_not_convert: Names = ()
    kv_cache_scheme: Any = None
    store_dtype: Word = "fp8"


def read(configs: Configs) -> Spec:
    config, origin = _Config.read(configs), " and ".join(configs)
    for name, known in ("fmt", ("e4m3", "float8_e4m3fn")), ("store_dtype", ("fp8",)):
        if (value := getattr(config, name)) not in known:
            raise UnsupportedFormat(f"{origin}: {name} {value!r} is not supported, only {known[0]}")
    report_unknown([config], origin)
    block = config.weight_block_size
    dense = (*config.ignored_layers, *config.modules_to_not_convert)
    rules = [*(Rule(f"{re.escape(name)}$", None) for name in dense), DENSE_HEAD, DENSE_EMBEDDINGS]
    schemes = [fp8_by_block(*block)] if block else [FP8_BY_TENSOR, FP8_BY_CHANNEL]
    rounds = config.activation_scheme != "none"
    rules += [Rule("", each, is_unordered=True, rounds_inputs=rounds) for each in schemes]
    return Spec.of_schemes(
        "fp8",
        "fp8",
        checked_rules(rules, origin, "ignored_layers"),
        fp8_block=block,
        activations="FP8" if rounds else None,
        kv_cache="FP8" if config.kv_cache_scheme else None,
    )

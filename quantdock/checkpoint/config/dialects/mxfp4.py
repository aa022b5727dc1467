"""``quant_method: mxfp4``, as OpenAI and Transformers write it for gpt-oss: only the experts."""

from quantdock.checkpoint.config.rules import Rule
from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.config.section import Configs, Section, report_unknown
from quantdock.checkpoint.config.spec import Spec
from quantdock.weight.floats import MXFP4_GROUP


class _Config(Section):
    harmless = frozenset({"modules_to_not_convert", "dequantize"})


def read(configs: Configs) -> Spec:
    report_unknown([_Config.read(configs)], " and ".join(configs))
    experts = Rule(r".*\.experts\.", Scheme(4, MXFP4_GROUP, is_float=True))
    return Spec.of_schemes("mxfp4", "mxfp4", (experts, Rule("", None)))

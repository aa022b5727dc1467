from quantdock.modeling.layers import LinearSlot
from tests.models import prompt_logprobs

TOKENS = list(range(5, 90, 3))
FORMATS = {
    "gptq": {"bits": 3, "act_order": True},
    "gptq_v2": {"bits": 2},
    "awq": {},
    "marlin": {"group_size": 128},
    "rotorquant": {"bits": 3},
}


def error(model, expected):
    return float((prompt_logprobs(model, TOKENS) - prompt_logprobs(expected, TOKENS)).abs().max())


def packed_layers(model):
    return [module for module in model.modules() if isinstance(module, LinearSlot)]

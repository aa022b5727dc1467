"""What the names of a checkpoint's tensors say, for those that are not part of a packed layer."""

import re
from collections.abc import Callable, Collection


def _matches(pattern: str) -> Callable[[str], bool]:
    whole = re.compile(pattern).fullmatch
    return lambda name: whole(name) is not None


# Folded into the weights already (OmniQuant), or scratch space and constants of a packer's kernel.
# Mistral's fake quantizers hold only the scales of a quantized KV cache.
is_folded = _matches(
    r".*(_smooth_(scale|shift)|\.(weight|\w+_fake)_quantizer\.\w+|\.wf(_unsqueeze_\w+)?)"
)
is_activation_scale = _matches(r".*\.(act|gelu_impl|act_fn)\.scales")
is_cache_scale = _matches(r"(.*\.)?((q|k|v|kv|prob)_scale|[qkv]_zero_point|[kv]_proj\.[kv]_bias)")
_is_derived = _matches(
    r"(.*\.)?(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)"
)
is_of_another_method = _matches(
    r".*\.(pre_quant_scale|B_24|B_meta|W_q|SCB|q_weight"
    r"|weight\.(absmax|quant_map|quant_state\.\w+))"
)
# A router's or an attention projection's own parameters, which stay beside its packed weight.
may_sit_on_a_packed_layer = _matches(r"(\w+_)?bias|[qkv]_scale|per_expert_scale|tid2eid")

# Of a layer's quantized inputs and outputs. Ours stay in the model's dtype.
ACTIVATION_SUFFIXES = (
    *(f"{a}_{b}" for a in ("input", "output") for b in ("scale", "global_scale", "zero_point")),
    *("activation_scale", "qscale_act"),  # Mistral's
)

# TGI's quantizer once saved its settings as tensors.
SETTINGS = {"gptq_bits": "bits", "gptq_groupsize": "group_size", "gptq_sym": "sym"}


def is_recomputed(name: str) -> bool:
    """Every host computes these itself, or needs them only for a quantized KV cache."""
    return _is_derived(name) or is_cache_scale(name)


def some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")

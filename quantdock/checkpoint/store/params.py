"""Mistral's ``params.json``, as the config of Transformers' class for the language model."""

from collections.abc import Mapping
from typing import Any

FILE, WEIGHTS = "params.json", "consolidated*.safetensors"
UNREAD = "unread_params"  # in the config: the settings for which that class has no place

_REQUIRED = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
}
_OPTIONAL = {
    "head_dim": ("head_dim", None),
    "activation": ("hidden_act", "silu"),
    "tied_embeddings": ("tie_word_embeddings", False),
    "sliding_window": ("sliding_window", None),
    "rope_theta": ("rope_theta", 10_000.0),
    "max_position_embeddings": ("max_position_embeddings", 128_000),
    "dtype": ("dtype", "bfloat16"),
}
_OTHERS = {"yarn", "llama_4_scaling", "quantization", "quantization_config", "vision_encoder"}
_HARMLESS = {"causal", "max_seq_len"}
_YARN = {"factor": "factor", "beta": "beta_fast", "alpha": "beta_slow"}
_LENGTH = "original_max_position_embeddings"


def as_config(params: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for another maker's file of that name."""
    if not params.keys() >= _REQUIRED.keys():
        return {}
    config = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"} | {
        **{ours: params[theirs] for theirs, ours in _REQUIRED.items()},
        **{ours: params.get(theirs) or usual for theirs, (ours, usual) in _OPTIONAL.items()},
    }
    known = _REQUIRED.keys() | _OPTIONAL.keys() | _OTHERS | _HARMLESS
    unread = [key for key, value in params.items() if value and key not in known]
    unread += ["sliding_window"] * isinstance(config["sliding_window"], list)
    yarn, scaling = params.get("yarn") or {}, params.get("llama_4_scaling") or {}
    if scaling and scaling[_LENGTH] != yarn.get(_LENGTH):  # the class has one length for both
        unread.append("llama_4_scaling")
    elif yarn:
        rope = {"rope_type": "yarn", "rope_theta": config.pop("rope_theta"), _LENGTH: yarn[_LENGTH]}
        rope |= {ours: float(yarn[theirs]) for theirs, ours in _YARN.items() if theirs in yarn}
        rope |= {} if yarn.get("apply_scale", True) else {"attention_factor": 1.0}
        config |= {"architectures": ["Ministral3ForCausalLM"], "model_type": "ministral3"}
        config["rope_parameters"] = rope | {"llama_4_scaling_beta": scaling.get("beta", 0.0)}
        config |= {"llama_4_scaling": scaling} if scaling else {}  # where vLLM looks for it
    if stated := params.get("quantization") or params.get("quantization_config"):
        config["quantization_config"] = _quantization(stated)
    return config | {UNREAD: unread} if unread else config


def _quantization(stated: Mapping[str, Any]) -> Mapping[str, Any]:
    if "qformat_weight" not in stated:  # compressed-tensors' own words
        return stated
    is_static = stated.get("qscheme_act") not in ("NO_SCALES", "BLOCK")
    settings = {
        "quant_method": "fp8",
        "fmt": stated["qformat_weight"].removeprefix("fp8_"),
        "activation_scheme": "static" if is_static else "dynamic",
    }
    if stated.get("qscheme_weight") == "BLOCK":
        settings["weight_block_size"] = [stated["block_size_out"], stated["block_size_in"]]
    return settings

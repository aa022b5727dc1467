"""From llama.cpp's name for a tensor to the one that the model's own files give it."""

import re

from quantdock.errors import UnsupportedFormat

_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MLP = "gate", "up", "down"
# A module, or a whole name where the suffix changes too. {} stands for the number of an expert.
_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{n}": f"self_attn.{n}_proj" for n in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{n}_norm": f"self_attn.{n}_norm" for n in "qk"},
    **{f"attn_{n}_norm": f"self_attn.{n}_layernorm" for n in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"ffn_{n}": f"mlp.{n}_proj" for n in _MLP},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{n}_exps": f"mlp.experts.{{}}.{n}_proj" for n in (*_MLP, "gate_up")},
    **{f"ffn_{n}_shexp": f"mlp.shared_experts.{n}_proj" for n in _MLP},
}
_QWEN = {
    **{f"ffn_{n}_shexp": f"mlp.shared_expert.{n}_proj" for n in _MLP},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_QWEN_3_5 = _QWEN | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_BY_MODEL_TYPE = {
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **{
            f"ffn_{n}_exps": f"block_sparse_moe.experts.{{}}.w{number}"
            for n, number in zip(_MLP, "132", strict=True)
        },
    },
    "qwen2_moe": _QWEN,
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": _QWEN_3_5,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gpt_oss": {
        "ffn_gate_inp": "mlp.router",
        **{f"ffn_{n}_exps.bias": f"mlp.experts.{n}_proj_bias" for n in ("gate_up", "down")},
    },
}


def block_of(stored: str) -> tuple[int | None, str]:
    """The number of its block, if any, and its name there."""
    found = re.fullmatch(r"blk\.(0|[1-9]\d{0,8})\.(.*)", stored, re.ASCII)
    return (int(found[1]), found[2]) if found else (None, stored)


def own_name(stored: str, model_type: str) -> str:
    block, name = block_of(stored)
    names = _ENDS if block is None else _BLOCK | _BY_MODEL_TYPE.get(model_type, {})
    prefix = "" if block is None else f"model.layers.{block}."
    module, _, suffix = name.partition(".")
    if name in names and (suffix or name == "ssm_a"):  # the only one that has no suffix
        return prefix + names[name]
    if module in names and suffix in ("weight", "bias"):
        return f"{prefix}{names[module]}.{suffix}"
    raise UnsupportedFormat(f"the tensor {stored} has no known place in a {model_type} model")

"""The tiny models that `make gguf` converts with llama.cpp, and where it leaves them."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(os.environ.get("GGUF_FILES", Path(__file__).parents[2] / ".models/gguf"))
needs_files = pytest.mark.skipif(not (ROOT / "tokens.json").exists(), reason="run `make gguf`")

PIECES = "sentencepiece"
SHAPE = {
    "vocab_size": 640,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LENGTH = "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 8.0, _LENGTH: 32}
_LLAMA_3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 512}
_GROUPED = _EXPERTS | {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
}
_LATENT = {
    "num_key_value_heads": 8,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_GEMMA = {
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "sliding_window": 16,
    "tie_word_embeddings": True,
}
_QWEN_3_5 = {
    "head_dim": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}


class Model(NamedTuple):
    model_type: str
    tokenizer: str  # PIECES, or the pattern that the real model's file names
    settings: dict
    flags: tuple = ()  # of the converter


MODELS = {
    "llama": Model("llama", PIECES, {"attention_bias": True, "mlp_bias": True}),
    "llama3": Model(
        "llama", "llama-bpe", {"rope_parameters": _LLAMA_3, "tie_word_embeddings": True}
    ),
    "llama-fused": Model("llama", PIECES, {"attention_bias": True}, ("--fuse-qkv",)),
    "mistral": Model("mistral", PIECES, {"head_dim": 64, "sliding_window": None}),
    "mixtral": Model("mixtral", PIECES, {"num_local_experts": 4}),
    "ministral3": Model(
        "ministral3",
        "tekken",
        {
            "rope_parameters": _YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
        },
    ),
    "qwen2": Model("qwen2", "qwen2", {"rope_parameters": _YARN}),
    "qwen2-moe": Model("qwen2_moe", "qwen2", _QWEN_EXPERTS),
    "qwen3": Model("qwen3", "qwen2", {"head_dim": 64, "tie_word_embeddings": True}),
    "qwen3-moe": Model(
        "qwen3_moe", "qwen2", _EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "head_dim": 64}
    ),
    "qwen3.5": Model("qwen3_5_text", "qwen35", _QWEN_3_5, ("--no-mtp",)),
    "qwen3.5-moe": Model(
        "qwen3_5_moe_text", "qwen35", _QWEN_3_5 | _QWEN_EXPERTS, ("--no-mtp", "--fuse-gate-up-exps")
    ),
    "gemma2": Model("gemma2", PIECES, _GEMMA | {"attn_logit_softcapping": 3.0}),
    "gemma3": Model(
        "gemma3_text",
        PIECES,
        _GEMMA
        | {
            "num_hidden_layers": 6,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "phi3": Model("phi3", PIECES, {"sliding_window": 24, _LENGTH: 256}),
    "phi3-long": Model(
        "phi3",
        PIECES,
        {
            _LENGTH: 32,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
                "short_factor": [1 + i / 8 for i in range(12)],
                "long_factor": [1.0 + i for i in range(12)],
            },
        },
    ),
    "gpt-oss": Model(
        "gpt_oss",
        "gpt-4o",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 16,
            "rope_parameters": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        },
    ),
    "glm4-moe": Model("glm4_moe", "glm4", _GROUPED | {"head_dim": 64, "use_qk_norm": True}),
    "deepseek-v2": Model(
        "deepseek_v2",
        "deepseek-llm",
        _GROUPED | _LATENT | {"q_lora_rank": None, "n_group": 1, "norm_topk_prob": False},
    ),
    "deepseek-v3": Model("deepseek_v3", "deepseek-v3", _GROUPED | _LATENT | {"q_lora_rank": 256}),
}
# What llama-quantize makes of the first model, besides every model's Q8_0 and Q4_K_M.
MIXES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S", "F16", "BF16"),
]
TEXTS = {
    "prose": "It's 1984, and THEY'LL say:  “naïve café owners” paid $1,234,567.89!\n\n\tWhy?  ",
    "code": "def f(x):\r\n    if x >= 10000:\n\t\treturn {'aB': x//2}  # fooBarBAZ\n"
    + " " * 37
    + "a/b/\n/c\n\n\n",
    "emoji": " 🦙 😶‍🌫️ 👩‍👩‍👧‍👦✅",
    "scripts": "我想在apple工作1314151天 こんにちは 한국어 Здравей हिन्दी ภาษาไทย հայ ქართ ½²",
}


def file_of(name, mix="Q8_0"):
    return ROOT / f"{name}-{mix}.gguf"

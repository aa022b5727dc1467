"""Small configs with every kind of cache."""

from tests.fit.configs import CONFIGS

_SMALL = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 256,
    "max_position_embeddings": 8192,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_GEMMA = CONFIGS["Gemma-3-27B"]
TINY = {
    "windows": _GEMMA
    | {
        "text_config": _GEMMA["text_config"]
        | _SMALL
        | {"num_hidden_layers": 8, "sliding_window": 128, "sliding_window_pattern": 4},
        "vision_config": _GEMMA["vision_config"] | {"num_hidden_layers": 1},
    },
    "hybrid": CONFIGS["Qwen3-Next"]
    | _SMALL
    | _EXPERTS
    | {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "latent": CONFIGS["DeepSeek-V3"]
    | {key: value for key, value in _SMALL.items() if key != "head_dim"}
    | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    | {"q_lora_rank": 128, "n_group": 1, "topk_group": 1, "quantization_config": None},
}

"""The sizes in some published configs, and the billions of weights that their makers state."""

import json


def _config(model_type, architecture, layers, hidden, heads, kv_heads, longest, **others):
    return {
        "model_type": model_type,
        "architectures": [f"{architecture}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": longest,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    } | others


# fmt: off
_QWEN = {"vocab_size": 151936, "head_dim": 128, "sliding_window": None, "use_sliding_window": False}
CONFIGS = {
    "Qwen3-32B": _config("qwen3", "Qwen3", 64, 5120, 64, 8, 40960, intermediate_size=25600) | _QWEN,
    "Qwen3-30B-A3B": _config(
        "qwen3_moe", "Qwen3Moe", 48, 2048, 32, 4, 40960, intermediate_size=6144, num_experts=128,
        num_experts_per_tok=8, moe_intermediate_size=768, **_QWEN,
    ),
    "Gemma-3-27B": {
        "model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {
            "model_type": "gemma3_text", "num_hidden_layers": 62, "hidden_size": 5376,
            "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128,
            "intermediate_size": 21504, "sliding_window": 1024,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        },
        "vision_config": {
            "model_type": "siglip_vision_model", "num_hidden_layers": 27, "hidden_size": 1152,
            "num_attention_heads": 16, "intermediate_size": 4304, "image_size": 896,
            "patch_size": 14,
        },
    },
    "gpt-oss-120b": _config(
        "gpt_oss", "GptOss", 36, 2880, 64, 8, 131072, head_dim=64, intermediate_size=2880,
        num_local_experts=128, num_experts_per_tok=4, sliding_window=128, vocab_size=201088,
        layer_types=["sliding_attention", "full_attention"] * 18,
        quantization_config={
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens",
                "lm_head",
            ],
        },
    ),
    "Qwen3-Next": _config(
        "qwen3_next", "Qwen3Next", 48, 2048, 16, 2, 262144, head_dim=256, intermediate_size=5120,
        num_experts=512, num_experts_per_tok=10, moe_intermediate_size=512, vocab_size=151936,
        shared_expert_intermediate_size=512, full_attention_interval=4, linear_conv_kernel_dim=4,
        linear_key_head_dim=128, linear_num_key_heads=16, linear_value_head_dim=128,
        linear_num_value_heads=32, partial_rotary_factor=0.25,
    ),
    "DeepSeek-V3": _config(
        "deepseek_v3", "DeepseekV3", 61, 7168, 128, 128, 163840, intermediate_size=18432,
        n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, first_k_dense_replace=3,
        moe_intermediate_size=2048, q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128,
        qk_rope_head_dim=64, v_head_dim=128, vocab_size=129280,
        rope_scaling={"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
        quantization_config={
            "quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3",
            "weight_block_size": [128, 128],
        },
    ),
}
BILLIONS = {
    "Qwen3-32B": 32.8, "Qwen3-30B-A3B": 30.5, "Gemma-3-27B": 27, "gpt-oss-120b": 116.8,
    "Qwen3-Next": 80, "DeepSeek-V3": 671,
}
# fmt: on


def saved(config, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder

"""Any architecture of Transformers, shrunk from its default config by what each key means."""

import re

import torch

HIDDEN, HEADS, VOCABULARY = 128, 4, 256
_MOST_PARAMETERS = 40e6
_SIZES = {
    r"hidden_size|d_model|n_embd|dim|embed_dim|word_embed_proj_dim|embedding_size": HIDDEN,
    r"(out|vision|text|audio|mm|output|lm)_hidden_size|output_(proj_)?dims?": HIDDEN,
    r"(vision_output|projection|projector_(in|out)put|vision_embed|text_embed)_dim": HIDDEN,
    r"(moe|expert|shared\w*|moe_shared\w*)_intermediate_size|expert_ffn_hidden_size": 96,
    r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|n_inner|d_ff|block_ff_dim": 192,
    r"num_(attention_)?heads|n_heads?|(en|de)coder_(num_)?attention_heads": HEADS,
    r"num_(global_)?key_value_heads|num_kv_heads|kv_n_heads|num_query_groups": HEADS // 2,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"n_routed_experts|(moe_)?num_(local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k(_experts)?|n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"q_lora_rank|hidden_size_per_layer_input": 64,
    r"linear_num_value_heads": 4,
    r"linear_num_key_heads|n_groups|mamba_n_groups|mamba_ngroups": 2,
    r"linear_(key|value)_head_dim|mamba_d_head|mamba_head_dim|mamba_headdim": 32,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"ssm_state_size|mamba_d_state|state_size": 16,
    r"num_nextn_predict_layers|num_kv_shared_layers|mtp_num_hidden_layers": 0,
}
_DEPTH = r"num_(hidden_)?layers|n_layers?|depth|(en|de)coder_layers"

# Defaults that describe no valid model, or that shrinking by key cannot know.
_WITH_BIAS = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_HEAD = {"head_dim": HIDDEN // HEADS}
_TOWER = _HEAD | {
    "intermediate_size": 192,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
}


def _mrope(*sections, **more):
    return {"text_config": {"rope_parameters": {"mrope_section": list(sections), **more}}}


_INTERLEAVED = _mrope(2, 1, 1, mrope_interleaved=True)
_HALF_ROTATED = _mrope(2, 3, 3, partial_rotary_factor=0.5)
CORRECTIONS = {
    "deepseek_v3": _WITH_BIAS,
    "falcon": {"num_kv_heads": 1},
    "gemma3": {"mm_tokens_per_image": 49},
    "gemma4": {
        "vision_config": {
            "hidden_size": HIDDEN,
            "num_hidden_layers": 1,
            "default_output_length": 280,
        }
        | _TOWER
    },
    "glm4_moe": _HEAD,
    "glm4_moe_lite": _WITH_BIAS | {"first_k_dense_replace": 1},
    "glm4v": {"text_config": {"attention_bias": True} | _HALF_ROTATED["text_config"]},
    # vLLM takes the width of its merger from the text model's MLP.
    "glm_ocr": {"text_config": {"intermediate_size": 3 * HIDDEN} | _HALF_ROTATED["text_config"]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "idefics3": {"vision_config": {"image_size": 256}},
    "lfm2": {"block_dim": HIDDEN},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 4 * HIDDEN}},  # four patches in one
    "minimax_m2": {"rotary_dim": HIDDEN // HEADS},
    "nemotron": {"num_key_value_heads": HEADS},
    "paddleocr_vl": _mrope(4, 6, 6),
    "qwen2_5_vl": _mrope(4, 6, 6),
    "qwen2_vl": _mrope(4, 6, 6),
    "qwen3_5": _INTERLEAVED,
    "qwen3_5_moe": _INTERLEAVED,
    "qwen3_vl": _mrope(6, 5, 5, mrope_interleaved=True)
    | {"vision_config": {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {"text_config": {"norm_topk_prob": True}},
    "xlm-roberta": {"position_embedding_type": "absolute"},
}


def _shrunk(values, corrections):
    depth = next((v for k, v in values.items() if re.fullmatch(_DEPTH, k) and type(v) is int), 0)
    by_layer = [
        key
        for key, value in values.items()
        if type(value) is list and depth and len(value) == depth and key != "architectures"
    ]
    kinds = [str([values[key][i] for key in by_layer]) for i in range(depth)]
    layers = sorted(
        {*range(min(2, depth)), *[kinds.index(kind) for kind in dict.fromkeys(kinds)][:5]}
    )
    result = {}
    for key, value in values.items():
        size = next((size for keys, size in _SIZES.items() if re.fullmatch(keys, key)), None)
        if key == "per_layer_config" and value:
            by_number = {int(i): each for i, each in value.items()}
            value = {new: by_number[old] for new, old in enumerate(layers) if old in by_number}
        elif type(value) is dict and key.endswith("config"):
            value = _shrunk(value, corrections.get(key, {}))
        elif key == "rope_parameters" and key in corrections:
            value = value | corrections[key]
        elif key in by_layer:
            value = [value[i] if size is None else size for i in layers]
        elif re.search(r"token_(id|index)$", key) and value is not None:
            value = [v % VOCABULARY for v in value] if type(value) is list else value % VOCABULARY
        elif type(value) is int and re.fullmatch(_DEPTH, key):
            value = len(layers)
        elif type(value) is int and value > 0 and size is not None:
            value = size
        result[key] = value
    heads = values.get("num_attention_heads")
    if heads and (values.get("num_key_value_heads") == heads or values.get("kv_lora_rank")):
        result["num_key_value_heads"] = HEADS
    if heads and type(values.get("head_dim")) is int and not values.get("kv_lora_rank"):
        result["head_dim"] = values["head_dim"] if _fixes_head_size(values) else HIDDEN // HEADS
    nested = [key for key, v in values.items() if type(v) is dict and key != "per_layer_config"]
    return result | {key: v for key, v in corrections.items() if key not in nested}


def _fixes_head_size(values):
    return "section" in str(values.get("rope_parameters")) or "global_head_dim" in values


def tiny(architecture, **changes):
    """Inflated, so that each layer matters to the output."""
    import transformers

    model_class = getattr(transformers, architecture)
    defaults = model_class.config_class().to_dict()
    corrections = CORRECTIONS.get(defaults["model_type"], {}) | changes
    config = model_class.config_class.from_dict(_shrunk(defaults, corrections))
    with torch.device("meta"):
        count = model_class._from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager").float().eval()
    for parameter in model.requires_grad_(False).parameters():
        noise = torch.randn(parameter.shape)
        if parameter.ndim == 1:
            parameter += 0.1 * noise
        elif parameter.ndim > 1 and parameter.is_floating_point():
            inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
            parameter.copy_(noise / max(inputs, 1) ** 0.5)
    return model

"""config.json, for each architecture that has been checked against llama.cpp's converter."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gguf import ExpertGatingFuncType

from quantdock.checkpoint.store.gguf import EMBEDDING
from quantdock.checkpoint.store.gguf.header import Contents
from quantdock.checkpoint.store.gguf.metadata import REQUIRED, Metadata
from quantdock.checkpoint.store.gguf.rope import LENGTH, original_length, rope_parameters
from quantdock.errors import DamagedFile, QuantdockError, UnsupportedFormat

Config = dict[str, Any]

_MOST_EXPERTS = 4096
_MAY_ROTATE_A_PART = "phi3", "qwen35", "qwen35moe", "glm4moe"


def architecture_of(contents: Contents) -> str:
    general = Metadata(contents, "general")
    name, kind = general.text("architecture", ""), general.text("type", "model")
    if name == "clip" or kind != "model":
        what = "a vision or audio tower (mmproj)" if name == "clip" else f"a GGUF {kind!r:.40}"
        raise QuantdockError(f"it holds {what}, and no language model: give the model's own file")
    if name not in _ARCHITECTURES:
        raise UnsupportedFormat(
            f"its architecture, {name!r:.40}, has not been checked, so it is not read; these "
            f"are: {', '.join(_ARCHITECTURES)}"
        )
    return str(name)


def model_config(contents: Contents) -> Config:
    """Any setting that it would leave out is refused, because it may change the model."""
    keys = Metadata(contents, name := architecture_of(contents))
    config = _ARCHITECTURES[name](keys)
    is_partial = "partial_rotary_factor" in config["rope_parameters"]
    if is_partial and name not in _MAY_ROTATE_A_PART:
        raise keys.invalid("rope.dimension_count")
    if not keys.flag("attention.causal", True):
        raise keys.invalid("attention.causal")
    if unasked := keys.unasked():
        raise UnsupportedFormat(f"its setting {unasked[0]} is not supported")
    return config


def _decoder(keys: Metadata, model_type: str, stem: str, rotated: int | None = None) -> Config:
    """``rotated`` is the size of what RoPE turns, where that is no part of a head."""
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", max(1, hidden // heads))
    blocks = keys.count("block_count") - keys.count("nextn_predict_layers", 0)
    for name in EMBEDDING, "blk.0.attn_norm.weight", f"blk.{blocks - 1}.attn_norm.weight":
        if name not in keys.tensors:
            raise DamagedFile(f"the tensor {name} is missing")
    if blocks > len(keys.tensors):
        raise keys.invalid("block_count")
    keys.ignore("vocab_size", "attention.value_length")  # the tensors' shapes say them
    return {
        "architectures": [f"{stem}ForCausalLM"],
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": keys.tensors[EMBEDDING].shape[0],
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length", hidden),  # absent if all experts
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": rotated or head_size,
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.count("context_length"),
        "rope_parameters": rope_parameters(keys, rotated or head_size),
    }


def _experts(keys: Metadata, count_key: str) -> Config:
    if (count := keys.count("expert_count")) > _MOST_EXPERTS:
        raise keys.invalid("expert_count")
    if (used := keys.count("expert_used_count")) > count:
        raise keys.invalid("expert_used_count")
    return {count_key: count, "num_experts_per_tok": used}


def _attention_bias(keys: Metadata) -> Config:
    return {"attention_bias": keys.has_tensor("attn_q.bias") or keys.has_tensor("attn_qkv.bias")}


def _llama(keys: Metadata) -> Config:
    if keys.count("expert_count", 0):
        return _decoder(keys, "mixtral", "Mixtral") | _experts(keys, "num_local_experts")
    biases = _attention_bias(keys) | {"mlp_bias": keys.has_tensor("ffn_up.bias")}
    return _decoder(keys, "llama", "Llama") | biases


def _mistral3(keys: Metadata) -> Config:
    config = _decoder(keys, "mistral", "Mistral")
    config["sliding_window"] = None
    if (rope := config["rope_parameters"])["rope_type"] != "yarn":
        return config
    if keys.real("rope.scaling.yarn_log_multiplier", 0.0):  # it cancels YaRN's own scale
        rope["attention_factor"] = 1.0
    rope["llama_4_scaling_beta"] = beta = keys.real("attention.temperature_scale", 0.0)
    return config | {
        "architectures": ["Ministral3ForCausalLM"],
        "model_type": "ministral3",
        "llama_4_scaling": {"beta": beta, LENGTH: rope[LENGTH]},  # where vLLM looks for it
    }


def _qwen3(keys: Metadata) -> Config:
    return _decoder(keys, "qwen3", "Qwen3") | _attention_bias(keys)


def _qwen_experts(keys: Metadata, *, is_shared: bool) -> Config:
    config = _experts(keys, "num_experts")
    config["moe_intermediate_size"] = keys.count("expert_feed_forward_length")
    if is_shared:
        config["shared_expert_intermediate_size"] = keys.count("expert_shared_feed_forward_length")
    return config


def _qwen2_moe(keys: Metadata) -> Config:
    experts = _qwen_experts(keys, is_shared=True) | {"norm_topk_prob": False}
    return _decoder(keys, "qwen2_moe", "Qwen2Moe") | experts


def _qwen3_moe(keys: Metadata) -> Config:
    experts = _qwen_experts(keys, is_shared=False) | {"norm_topk_prob": True}
    return _decoder(keys, "qwen3_moe", "Qwen3Moe") | _attention_bias(keys) | experts


def _qwen3_5(keys: Metadata, model_type: str = "qwen3_5_text", stem: str = "Qwen3_5") -> Config:
    config, value_heads = _decoder(keys, model_type, stem), keys.count("ssm.time_step_rank")
    if value_heads % (key_heads := keys.count("ssm.group_count")):
        raise keys.invalid("ssm.group_count")
    sections = keys.numbers("rope.dimension_sections", 4)[:3]
    config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    keys.ignore("full_attention_interval", "attention.recurrent_layers")  # the tensors say them
    recurs = (f"blk.{i}.ssm_a" in keys.tensors for i in range(config["num_hidden_layers"]))
    return config | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "mamba_ssm_dtype": "float32",  # of the state, which llama.cpp holds so too
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _qwen3_5_moe(keys: Metadata) -> Config:
    return _qwen3_5(keys, "qwen3_5_moe_text", "Qwen3_5Moe") | _qwen_experts(keys, is_shared=True)


def _windows(keys: Metadata, config: Config, period: int, usual: int | None) -> Config:
    """The last layer of each period sees everything."""
    window = keys.count("attention.sliding_window", usual)
    period = keys.count("attention.sliding_window_pattern", period) if window else 1
    slides = ((i + 1) % period for i in range(config["num_hidden_layers"]))
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": kinds,
    }


def _gemma(keys: Metadata, config: Config, blocks_of_27b: int) -> Config:
    """No key holds the queries' scale, which only the largest model takes from its width."""
    by_width = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == blocks_of_27b
    return config | {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": by_width if is_27b else config["head_dim"],
        "attn_logit_softcapping": keys.real("attn_logit_softcapping", 0.0) or None,
        "final_logit_softcapping": keys.real("final_logit_softcapping", 0.0) or None,
    }


def _gemma2(keys: Metadata) -> Config:
    keys.real("attn_logit_softcapping")  # the first converters dropped the caps, and the window
    return _gemma(keys, _windows(keys, _decoder(keys, "gemma2", "Gemma2"), 2, 4096), 46)


def _gemma3(keys: Metadata) -> Config:
    config = _gemma(keys, _windows(keys, _decoder(keys, "gemma3_text", "Gemma3"), 6, None), 62)
    local = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 10_000.0)}
    rope = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return config | {"rope_parameters": rope}


def _phi3(keys: Metadata) -> Config:
    window = {"sliding_window": keys.count("attention.sliding_window", None)}
    return _decoder(keys, "phi3", "Phi3") | window | {LENGTH: original_length(keys)}


def _gpt_oss(keys: Metadata) -> Config:
    config = _windows(keys, _decoder(keys, "gpt_oss", "GptOss"), 2, REQUIRED)
    if (rope := config["rope_parameters"])["rope_type"] == "yarn":  # OpenAI's, which no key holds
        config["rope_parameters"] = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False} | rope
    width = {"intermediate_size": keys.count("expert_feed_forward_length"), "swiglu_limit": 7.0}
    return config | _experts(keys, "num_local_experts") | width


def _grouped_experts(keys: Metadata) -> Config:
    """DeepSeek's. The routers that have a bias are those that use a sigmoid."""
    has_bias, groups = keys.has_tensor("exp_probs_b.bias"), keys.count("expert_group_count", 1)
    gating = ExpertGatingFuncType.SIGMOID if has_bias else ExpertGatingFuncType.SOFTMAX
    if keys.count("expert_gating_func", gating) != gating:
        raise keys.invalid("expert_gating_func")
    greedy = "group_limited_greedy" if groups > 1 else "greedy"
    return _experts(keys, "n_routed_experts") | {
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.real("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": keys.count("expert_group_used_count", groups),
        "scoring_func": gating.name.lower(),
        "topk_method": "noaux_tc" if has_bias else greedy,
        "num_nextn_predict_layers": 0,
    }


def _glm4_moe(keys: Metadata) -> Config:
    config = _decoder(keys, "glm4_moe", "Glm4Moe") | _attention_bias(keys) | _grouped_experts(keys)
    config["partial_rotary_factor"] = config["rope_parameters"].get("partial_rotary_factor", 1.0)
    return config | {"use_qk_norm": keys.has_tensor("attn_q_norm.weight")}


def _deepseek2(keys: Metadata) -> Config:
    """Files from before llama.cpp split kv_b_proj state a head's sizes under the plain keys."""
    version = 3 if keys.has_tensor("exp_probs_b.bias") else 2
    rotated = keys.count("rope.dimension_count")
    config = _decoder(keys, f"deepseek_v{version}", f"DeepseekV{version}", rotated)
    key, value = (
        keys.count(f"attention.{part}_length_mla", 0) or keys.count(f"attention.{part}_length")
        for part in ("key", "value")
    )
    if tenth := keys.real("rope.scaling.yarn_log_multiplier", 0.0):
        config["rope_parameters"] |= dict.fromkeys(
            ("mscale", "mscale_all_dim"), round(10 * tenth, 6)
        )
    return (config | _grouped_experts(keys)) | {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": keys.count("attention.q_lora_rank", None),
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
    }


_ARCHITECTURES: dict[str, Callable[[Metadata], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": partial(_decoder, model_type="qwen2", stem="Qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
    "glm4moe": _glm4_moe,
    "deepseek2": _deepseek2,
}

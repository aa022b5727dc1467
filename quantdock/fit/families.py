"""A config's shape, once it is known to be the model that Transformers would build."""

import re
from pathlib import Path
from typing import Any

from quantdock.errors import QuantdockError
from quantdock.fit.shape import Shape, Unstated, shape_of

TOWERS = re.compile(r"(^|\.)(vis(ion|ual)|audio|multi_?modal|embed_(vision|audio))")
_TOLERANCE = 0.01  # norms, biases and positions are not counted

_TIED = {"tie_word_embeddings": True, "head_dim": 256}
_WINDOWS = {"sliding_window": 4096, "sliding_window_pattern": 2}
_NO_WINDOWS = {"use_sliding_window": False}
_DELTA_RULE = {"head_dim": 256, "full_attention_interval": 4, "attn_output_gate": True}
_DEEPSEEK = {"n_shared_experts": 1, "q_lora_rank": 1536, "first_k_dense_replace": 3}
# What a config of these families leaves unsaid. This only saves the seconds that Transformers
# takes to import: any other family is built and counted, as the tests do with these.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096},
    "mixtral": {},
    "phi3": {},
    "qwen2": _NO_WINDOWS,
    "qwen3": _NO_WINDOWS | {"head_dim": 128},
    "qwen3_moe": _NO_WINDOWS,
    "qwen3_next": _DELTA_RULE,
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": _DELTA_RULE,
    "gemma2": _TIED | _WINDOWS,
    "gemma3_text": _TIED
    | _WINDOWS
    | {"sliding_window_pattern": 6, "vocab_size": 262_208, "max_position_embeddings": 131_072},
    "gpt_oss": _WINDOWS | {"sliding_window": 128, "head_dim": 64},
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": {"n_shared_experts": 1, "first_k_dense_replace": 1},
}


def read_shape(config: dict[str, Any], folder: Path | None, trusted: bool = False) -> Shape:
    """Without a ``folder`` that holds it, the config is taken to be complete."""
    text = config.get("text_config") or config
    if not isinstance(text, dict):
        raise QuantdockError("text_config is not an object")
    if "tie_word_embeddings" in config:
        text = text | {"tie_word_embeddings": config["tie_word_embeddings"]}
    unsaid = FAMILIES.get(str(text.get("model_type")))
    if folder is None:
        return shape_of((unsaid or {}) | text)
    try:
        if unsaid is not None and "num_key_value_heads" in text:
            return shape_of(unsaid | text)
    except Unstated:
        pass
    return counted_shape(folder, trusted)


def counted_shape(folder: Path, trust_remote_code: bool = False) -> Shape:
    import torch

    from quantdock.checkpoint.read.skeleton import empty_model

    with torch.device("meta"):  # or each tensor is allocated for a moment
        model = empty_model(folder, trust_remote_code)
    if not model.can_generate():
        raise QuantdockError(f"{type(model).__name__} writes no text")
    model.tie_weights()
    count = sum(p.numel() for name, p in model.named_parameters() if not TOWERS.search(name))
    text = model.config.get_text_config()
    config = text.to_dict() | {name: getattr(text, name) for name in text.attribute_map}
    config["tie_word_embeddings"] = (
        model.get_input_embeddings().weight is model.get_output_embeddings().weight
    )
    config = FAMILIES.get(text.model_type, {}) | config
    for has_gates in False, True:
        if abs((shape := shape_of(config, has_gates)).weights / count - 1) < _TOLERANCE:
            return shape
    raise QuantdockError(
        f"{type(model).__name__} has {count:,} weights, where the layers that are known would "
        f"have {shape.weights:,}"
    )

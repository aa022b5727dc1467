"""The defaults that TGI's launcher derives from config.json, for when it discards that file.

It does so over a ``quant_method`` that it does not know. Tests compare these with the launcher's.
"""

import json
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tgi_layers.methods import TGI_METHODS

Config = Mapping[str, Any]

FLASHINFER_HEAD_SIZES = (64, 128, 256)
BLIND_ATTENTION, BLIND_PREFIX_CACHING = "flashinfer", "true"  # what it sets with no config

_PREFILL_TOKENS = {"gemma3": 8000, "qwen2_vl": 10_000, "qwen2_5_vl": 10_000}
# The float16 TFLOPS that the launcher assumes, by what follows "NVIDIA" in the card's name.
_TERAFLOPS = {
    "4090": 82,
    "t4": 65,
    "l4": 121,
    "l40": 181,
    "l40s": 363,
    "a10g": 125,
    "a40": 149,
    **dict.fromkeys(("a100", "a100-sxm4-40gb", "a100-sxm4-80gb", "a100-80gb-pcie"), 312),
    **dict.fromkeys(("h100", "h100-nvl", "h100-80gb-hbm3"), 900),
    "h200": 989,
}


def stated_settings(config: Config) -> Config:
    """TGI knows each setting by one spelling, in one place."""
    stated = config.get("quantization_config")
    return stated if isinstance(stated, Mapping) else {}


def is_discarded(config: Config, path: Path) -> bool:
    label = stated_settings(config).get("quant_method")
    return label not in (None, *TGI_METHODS) or not _is_bare_utf8(path)


def is_plain(config: Config, path: Path) -> bool:
    """Whether TGI's Transformers can read the file."""
    return config.get("quantization_config", {}) is not None and _is_bare_utf8(path)


def _is_bare_utf8(path: Path) -> bool:
    return not path.exists() or json.detect_encoding(path.read_bytes()) == "utf-8"


def default_attention(config: Config) -> str:
    if _head_size(config) in FLASHINFER_HEAD_SIZES and not _avoids_flashinfer(config):
        return "flashinfer"
    return "flashdecoding" if _is_ampere_or_later() else "paged"


def default_prefix_caching(config: Config, attention: str, has_adapters: bool) -> str:
    refusals = (
        config.get("vision_config") is not None,
        config.get("is_encoder_decoder"),
        _head_size(config) not in FLASHINFER_HEAD_SIZES,
        has_adapters,
        attention == "paged",
        _avoids_flashinfer(config) and not _is_ampere_or_later(),
    )
    return "0" if any(refusals) else "true"


def default_prefill_tokens(config: Config, shards: int) -> int:
    """As many tokens as the cards compute in a second, within the model's context."""
    work = _flops_per_token(config)
    tokens = shards * _TERAFLOPS.get(_card_name(), 0) * 10**12 // work if work else 0
    if tokens <= 100:
        tokens = _PREFILL_TOKENS.get(str(config.get("model_type")), 4096)
    context = _size(config, "max_position_embeddings", "max_seq_len", "n_positions")
    return min(tokens, context or tokens)


def _size(config: Config, *keys: str) -> int:
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)


def _head_size(config: Config) -> int:
    hidden, heads = _size(config, "hidden_size", "n_embd"), _size(config, "num_attention_heads")
    size = _size(config, "head_dim") or (hidden // heads if heads and hidden % heads == 0 else 0)
    if size or not isinstance(text := config.get("text_config"), Mapping):
        return size
    return _size(text, "head_dim") or (256 if config.get("model_type") == "gemma3" else 0)


def _avoids_flashinfer(config: Config) -> bool:
    return config.get("model_type") in ("falcon", "deepseek_v2")


def _flops_per_token(config: Config) -> int:
    heads, inner = _size(config, "num_attention_heads"), _size(config, "intermediate_size")
    if config.get("vision_config") is not None or not (heads and inner and _head_size(config)):
        return 0
    shared_heads = _size(config, "num_key_value_heads") or heads
    experts = (_size(config, "num_experts_per_tok") or 1) + _size(config, "n_shared_experts")
    outputs = (3 * heads + 2 * shared_heads) * _head_size(config) + 3 * inner * experts
    return 2 * outputs * _size(config, "hidden_size", "n_embd") * _size(config, "num_hidden_layers")


def _card_name() -> str:
    if shutil.which("nvidia-smi") is None:
        return ""
    query = ["nvidia-smi", "--query-gpu=gpu_name", "--format=csv"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    return "".join(lines[1:2]).lower().replace(" ", "-").removeprefix("nvidia-")


def _is_ampere_or_later() -> bool:
    import torch  # takes seconds, and few models get this far

    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8

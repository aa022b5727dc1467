"""Transformers' ``rope_parameters``, from the keys and tensors that the converter made of them."""

import math
from typing import Any

import numpy as np

from quantdock.checkpoint.store.gguf.metadata import Metadata
from quantdock.errors import QuantdockError, UnsupportedFormat

TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
LENGTH = "original_max_position_embeddings"

_LOW, _HIGH = 1.0, 4.0  # Llama 3's bounds on the frequencies that it blends
_YARN = {
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "attn_factor": "attention_factor",
}


def rope_parameters(keys: Metadata, head_size: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base", 10_000.0)}
    if (size := keys.count("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = size / head_size
    if size > head_size or rope["rope_theta"] <= 0:
        raise keys.invalid("rope.dimension_count" if size > head_size else "rope.freq_base")
    factor = keys.real("rope.scaling.factor", 0.0)
    kind = keys.text("rope.scaling.type", "none" if factor in (0, 1) else "linear")
    keys.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
    frequencies, long, short = (_factors(keys, name, size // 2) for name in TENSORS)
    if frequencies is not None and kind == "none":
        return rope | _llama_3(frequencies, rope["rope_theta"])
    if long is not None and short is not None and kind in ("none", "longrope"):
        keys.ignore("rope.scaling.attn_factor")  # it follows from the two lengths
        factors = {"long_factor": long.tolist(), "short_factor": short.tolist()}
        return rope | {"rope_type": "longrope", **factors, LENGTH: original_length(keys)}
    if kind not in ("none", "linear", "yarn") or any(map(keys.has_tensor, TENSORS)):
        raise UnsupportedFormat(f"its kind of RoPE scaling ({kind!r:.40}) is not supported")
    if kind == "none" or not factor:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        stated = {ours: keys.real(f"rope.scaling.yarn_{key}", None) for key, ours in _YARN.items()}
        rope |= {key: value for key, value in stated.items() if value}
        rope[LENGTH] = original_length(keys)
    return rope


def original_length(keys: Metadata) -> int:
    return int(keys.count("rope.scaling.original_context_length", keys.count("context_length")))


def _factors(keys: Metadata, name: str, count: int) -> np.ndarray | None:
    if (tensor := keys.tensors.get(name)) is None:
        return None
    if (tensor.kind, tensor.shape) != ("F32", (count,)):
        raise QuantdockError(f"{name} is {tensor.kind} {list(tensor.shape)}, not F32 [{count}]")
    factors = np.fromfile(tensor.path, "<f4", count, offset=tensor.offset)
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise QuantdockError(f"{name} holds numbers that are not positive")
    return factors


def _llama_3(factors: np.ndarray, theta: float) -> dict[str, Any]:
    """The settings that give these factors, one for each frequency."""
    factor, turns = float(factors.max()), theta ** -np.linspace(0, 1, len(factors), False)
    for length in (1 << power for power in range(4, 21)):
        blend = ((length * turns / (2 * math.pi) - _LOW) / (_HIGH - _LOW)).clip(0, 1)
        if np.allclose(1 / ((1 - blend) / factor + blend), factors, rtol=1e-4):
            bounds = {"low_freq_factor": _LOW, "high_freq_factor": _HIGH}
            return {"rope_type": "llama3", "factor": factor, **bounds, LENGTH: length}
    raise UnsupportedFormat(f"{TENSORS[0]} scales RoPE otherwise than Llama 3 does")

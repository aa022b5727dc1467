"""From llama.cpp's name for a tensor to the one that the model's own files give it.

The ``gguf`` package lists what any model calls each tensor. It does not say which model does.
"""

import re
from functools import cache

import gguf

from quantdock.errors import UnsupportedFormat

_BLOCK = "model.layers.{bid}."
# Of the names in that list, a model has the first that fits these, or else the very first.
_USUAL = r"self_attn\.(qkv_proj|[qk]_norm)$|mlp\.gate$|mlp\.shared_experts\."
_QWEN, _GEMMA = r"mlp\.shared_expert\.|linear_attn\.", "pre_feedforward"
_BY_MODEL_TYPE = {
    **dict.fromkeys(["qwen2_moe", "qwen3_5_text", "qwen3_5_moe_text"], _QWEN),
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA),
    "mixtral": r"block_sparse_moe\.(gate$|experts\.w)",
    "phi3": r"mlp\.gate_up_proj",
    "gpt_oss": r"mlp\.router",
}
# The converter renames these before it looks them up.
_RENAMED = {
    "sinks.weight": "sinks",
    "e_score_correction.bias": "e_score_correction_bias",
    "dt_proj.bias": "dt_bias",
    r"experts\.\{\}\.(\w+)\.bias": r"experts.\1_bias",
}
# It can fuse these in any architecture, which the package's release does not know yet.
_FUSED = gguf.MODEL_TENSOR.ATTN_QKV, gguf.MODEL_TENSOR.FFN_GATE_UP_EXP


def block_of(stored: str) -> tuple[int | None, str]:
    """The number of its block, if any, and its name there."""
    found = re.fullmatch(r"blk\.(0|[1-9]\d{0,8})\.(.*)", stored, re.ASCII)
    return (int(found[1]), found[2]) if found else (None, stored)


def own_name(stored: str, architecture: str, model_type: str) -> str:
    """{} stands for the number of an expert."""
    block, name = block_of(stored)
    module, dot, suffix = name.partition(".")
    own = _modules(architecture, model_type).get(module if block is None else "blk.{bid}." + module)
    if own is None or suffix not in (("",) if module == "ssm_a" else ("weight", "bias")):
        raise UnsupportedFormat(f"the tensor {stored} has no known place in a {model_type} model")
    name = own.format(bid=block).replace(".experts.", ".experts.{}.") + dot + suffix
    for theirs, ours in _RENAMED.items():
        name = re.sub(theirs, ours, name)
    return name


@cache
def _modules(architecture: str, model_type: str) -> dict[str, str]:
    (number,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    listed = gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg
    spellings: dict[str, list[str]] = {}
    for kind in *gguf.MODEL_TENSORS[number], *_FUSED:
        names = (name for name in listed.get(kind, ()) if name.startswith(("model.", "lm_head")))
        spellings.setdefault(gguf.TENSOR_NAMES[kind], []).extend(names)

    def preference(name: str) -> list[bool]:
        patterns = _BY_MODEL_TYPE.get(model_type, _USUAL), _USUAL
        fits = (bool(re.match(each, name.removeprefix(_BLOCK))) for each in patterns)
        return [*fits, name.startswith(_BLOCK)]

    return {module: max(names, key=preference) for module, names in spellings.items() if names}

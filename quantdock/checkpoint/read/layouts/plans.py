"""What must move, so that a checkpoint's layers are those of Transformers' class."""

import re
from typing import Any

import torch

from quantdock.checkpoint.read.layouts.fusions import Fusion, Fusions
from quantdock.checkpoint.read.layouts.rearranged import Piece, Plan, Rearranged, weight_shape
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.leftovers import some
from quantdock.errors import QuantdockError, warn

_MISTRAL_ENDS = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_MISTRAL_BLOCK = {
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in "qkvo"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_MISTRAL_VISION = ("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_proj")


def fitted(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """The same object if nothing moves."""
    if isinstance(checkpoint, Rearranged):
        return checkpoint
    if has_mistral_names(checkpoint):
        return _from_mistral(checkpoint, model.config.get_text_config())
    fusions, plan = Fusions(model), dict[str, Any]()
    for module in _modules(checkpoint):
        if fusion := fusions.of(module):
            plan |= _regrouped(checkpoint, fusion)
    return Rearranged(checkpoint, plan) if plan else checkpoint


def has_mistral_names(checkpoint: Checkpoint) -> bool:
    return all(weight_shape(checkpoint, n) for n in ("tok_embeddings", "layers.0.ffn_norm"))


def _modules(checkpoint: Checkpoint) -> list[str]:
    dense = (name for name in checkpoint.dense_names if name.endswith(".weight"))
    return [*checkpoint.layers, *(name.removesuffix(".weight") for name in dense)]


def _regrouped(checkpoint: Checkpoint, fusion: Fusion) -> Plan:
    """A layer that is stored both ways, or only partly, is left for the check that names it."""
    whole = weight_shape(checkpoint, fusion.whole)
    parts = {name: shape for name in fusion.outputs if (shape := weight_shape(checkpoint, name))}
    sizes = list(fusion.outputs.values())
    if fusion.is_held_whole and not whole and len(parts) == len(sizes):
        for name, shape in parts.items():
            _expect(checkpoint, name, shape, (fusion.outputs[name], fusion.inputs))
        return {fusion.whole: [Piece(name) for name in parts]}
    if not fusion.is_held_whole and whole and not parts:
        _expect(checkpoint, fusion.whole, whole, (sum(sizes), fusion.inputs))
        cuts = zip(fusion.outputs, torch.arange(whole[0], device="cpu").split(sizes), strict=True)
        return {name: [Piece(fusion.whole, rows)] for name, rows in cuts}
    return {}


def _from_mistral(checkpoint: Checkpoint, config: Any) -> Checkpoint:
    """It rotates neighbouring features of a head, where Transformers rotates its two halves."""
    heads = {"wq": config.num_attention_heads, "wk": config.num_key_value_heads}
    size = getattr(config, "head_dim", None) or config.hidden_size // heads["wq"]
    plan = {}
    for module in _modules(checkpoint):
        if module in _MISTRAL_ENDS:
            plan[_MISTRAL_ENDS[module]] = [Piece(module)]
        elif (found := re.fullmatch(r"(layers\.\d+)\.(.*)", module)) and found[2] in _MISTRAL_BLOCK:
            rows = None
            if count := heads.get(module.rpartition(".")[2]):
                shape = weight_shape(checkpoint, module)
                _expect(checkpoint, module, shape, (count * size, config.hidden_size))
                rows = torch.arange(count * size, device="cpu").view(count, -1, 2).mT.flatten()
            plan[f"model.{found[1]}.{_MISTRAL_BLOCK[found[2]]}"] = [Piece(module, rows)]
    names = *checkpoint.layers, *checkpoint.dense_names
    if vision := [name for name in names if name.startswith(_MISTRAL_VISION)]:
        warn(
            f"{checkpoint.folder}: only vLLM reads a vision encoder in Mistral's own layout, so "
            f"this leaves out {some(vision)}: for images, use the files with config.json"
        )
    return Rearranged(checkpoint, plan, vision)


def _expect(checkpoint: Checkpoint, name: str, shape: Any, wanted: tuple[int, int]) -> None:
    if shape != wanted:
        raise QuantdockError(
            f"{checkpoint.folder}: the shape of layer {name} contradicts the config: it is "
            f"{list(shape)}, and not {list(wanted)}"
        )

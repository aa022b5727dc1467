"""Tiny checkpoints for the serving tests, and ways to edit them."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.models import quantize_folder, save_dense, tiny_model

# Fused parts that differ in width, in order and in being packed at all.
MIXED_LAYERS = {
    r"0\.self_attn\.k_proj": {"bits": 8},
    r"0\.self_attn\.v_proj": {"bits": 2, "act_order": True},
    r"0\.self_attn\.o_proj": {"group_size": -1},
    r"0\.mlp\.up_proj": None,
    r"1\.self_attn\.k_proj": None,
    r"1\.self_attn\.o_proj": None,
    r"1\.mlp\.(up|down)_proj": {"bits": 3, "act_order": True},
}


def quantized(root, family="llama", shape=None, **settings):
    dense = save_dense(tiny_model(family, **(shape or {})), root / "dense")
    return quantize_folder(dense, root / "packed", **settings)


def pair(root, family="llama", shape=None, **settings):
    """Two checkpoints that differ only in their numbers."""
    return [
        quantize_folder(
            save_dense(tiny_model(family, seed, **(shape or {})), root / f"dense{seed}"),
            root / f"packed{seed}",
            **settings,
        )
        for seed in (0, 1)
    ]


def edited(source, output, *, tensors=None, config=None):
    """A copy in which the two functions have changed the tensors and config.json in place."""
    shutil.copytree(source, output)
    if tensors:
        found = load_file(output / "model.safetensors")
        tensors(found)
        save_file(found, output / "model.safetensors")
    if config:
        found = json.loads((output / "config.json").read_text())
        config(found)
        (output / "config.json").write_text(json.dumps(found))
    return output


def relabelled(source, output, settings):
    """A copy whose only quantization config is ``settings``, in config.json."""
    edited(source, output, config=lambda config: config.update(quantization_config=settings))
    for side_file in output.glob("quant*config.json"):
        side_file.unlink()
    return output


def add_adapter(model, folder, rank=8):
    """Merge a random LoRA adapter into ``model``, and save it as PEFT would."""
    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, layer in model.named_modules():
        if name.endswith(tuple(targets)):
            a = torch.randn(rank, layer.in_features, generator=generator) / layer.in_features**0.5
            b = torch.randn(layer.out_features, rank, generator=generator) / 5
            layer.weight.data += b @ a
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder

"""Draft models for speculative decoding. Each function gives a packed case and its dense twin."""

import torch
from safetensors.torch import load_file

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from tests.conformance.tiny import tiny
from tests.conformance.twins import write_twins
from tests.vllm_plugin.folders import edited, quantized


def eagle(root):
    """A packed draft with neither an embedding nor a head, beside a packed model."""

    def as_a_draft(tensors):
        layers = {n[6:]: t for n, t in tensors.items() if n.startswith("model.layers.")}
        del layers["layers.0.input_layernorm.weight"]
        tensors.clear()
        tensors |= layers | {
            "fc.weight": torch.randn(128, 256, generator=torch.manual_seed(0)) / 16
        }

    target = quantized(root / "target", bits=3)
    packed = quantized(root / "draft", shape={"num_hidden_layers": 1}, bits=3)
    convert(Checkpoint(packed), "dense", root / "twin", dtype=torch.float32)
    drafts = (
        edited(each, root / f"{each.name}-draft", tensors=as_a_draft)
        for each in (packed, root / "twin")
    )
    return [
        (target, {"method": "eagle", "model": str(each), "num_speculative_tokens": 2})
        for each in drafts
    ]


def mtp(root):
    """Quantizers leave the layer that predicts further tokens dense, with its experts."""
    model = tiny("Qwen3NextForCausalLM")
    dense, packed = write_twins(model, root)
    block = f"model.layers.{model.config.layer_types.index('full_attention')}."
    stored = load_file(dense / "model.safetensors")
    added = {n.replace(block, "mtp.layers.0."): t for n, t in stored.items() if n.startswith(block)}
    for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        added[f"mtp.{norm}.weight"] = stored["model.norm.weight"].clone()
    added["mtp.fc.weight"] = torch.randn(128, 256, generator=torch.manual_seed(0)) / 16
    changes = {
        "tensors": lambda tensors: tensors.update(added),
        "config": lambda config: config.update(num_nextn_predict_layers=1),
    }
    folders = (edited(each, root / f"{each.name}-mtp", **changes) for each in (packed, dense))
    return [(folder, {"method": "mtp", "num_speculative_tokens": 1}) for folder in folders]

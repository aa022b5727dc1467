"""One-layer checkpoints in every format: the original packers' files, and shapes that cut badly."""

import json

import torch
from safetensors.torch import load_file, save_file

from quantdock.checkpoint.formats import quantization_config
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.weight.synthetic import random_weight
from tests.golden_layers import LAYER, golden_folder

_GOLDEN = (
    "awq_gemm",
    "awq_gemv",
    "awq_gemv_fast",
    "gptq_v1_cuda_w2",
    "gptq_v1_cuda_w3_actorder",
    "gptq_v1_cuda_w8",
    "gptq_v1_triton_w4_actorder",
    "gptq_v1_triton_w4_channel",
    "gptqmodel_v1_w2_borrow",
    "marlin_channel",
    "marlin_g128",
    "omniquant_v1_w3",
    "omniquant_v2_w4_sym_ragged",
)
# With 896 inputs and groups of 128, one group lies on both of two ranks.
_WRITTEN = {
    "gptq 3-bit, split group": ("gptq_v2", 896, {"bits": 3}),
    "gptq act-order, split group": ("gptq_v2", 896, {"act_order": True}),
    "gptq, short last group": ("gptq_v2", 576, {}),
    "awq, split group": ("awq", 896, {}),
    "marlin, split group": ("marlin", 896, {"symmetric": True}),
    **{
        f"rotorquant {kind}, split group": ("rotorquant", 896, {"bits": bits, "rotation": kind})
        for bits, kind in ((3, "butterfly"), (4, "rotor"), (2, "quaternion"), (3, "planar"))
    },
    "rotorquant, whole groups": ("rotorquant", 512, {"rotation": "butterfly"}),
}
LAYERS = (*_GOLDEN, *_WRITTEN)


def write_checkpoint(folder, target, layers, dense=None):
    first = next(iter(layers.values()))
    extra = {"rotation": first.rotation.kind, "model_id": "none"} if first.rotation else {}
    with CheckpointWriter(folder) as writer:
        for name, weight in layers.items():
            writer.add_layer(name, target, weight)
        for name, tensor in (dense or {}).items():
            writer.add(name, tensor)
        writer.write_config({}, quantization_config(target, first.bits, first.group_size, **extra))
    return folder


def open_layer(case, scratch):
    if case in _GOLDEN:
        return Checkpoint(golden_folder(scratch, case)), LAYER
    target, in_features, options = _WRITTEN[case]
    layers = {LAYER: random_weight(256, in_features, **options)}
    return Checkpoint(write_checkpoint(scratch / "model", target, layers)), LAYER


def edit_config(folder, model=None, quantization=None):
    """A quantization setting of None is removed."""
    (folder / "quantize_config.json").unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_text()) | (model or {})
    merged = config.get("quantization_config", {}) | (quantization or {})
    config["quantization_config"] = {k: v for k, v in merged.items() if v is not None}
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def inputs(features):
    return torch.randn(5, features, generator=torch.Generator().manual_seed(0))


def relative_error(result, expected):
    assert result.shape == expected.shape
    return float((result - expected).norm() / expected.norm())

"""Whole models in the AWQ layouts that we only read. test_formats.py holds these to AutoAWQ's."""

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from quantdock.checkpoint.formats import write_layer
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.weight.packing import pack_bits
from tests.vllm_plugin.folders import quantized, relabelled

VERSIONS = ("gemv", "gemv_fast", "marlin")


def stored(weight, version):
    if version == "marlin":
        legacy = write_layer("marlin", weight)
        return {"qweight": legacy["B"], "scales": legacy["s"]}
    padding = (0, -weight.scales.shape[1] % (8 * max(1, 128 // weight.group_size)))
    scales, zeros = pad(weight.scales, padding), pad(weight.zeros, padding)
    if version == "gemv":
        words = pack_bits(weight.codes, 4)
        return {"qweight": words, "qzeros": pack_bits(zeros, 4), "scales": scales}
    outputs, inputs = weight.codes.shape
    n, k = torch.arange(outputs)[:, None], torch.arange(inputs)
    place = k // 64 * 256 + n % 4 * 64 + k // 32 % 2 * 32 + k % 8 // 2 * 8 + k % 2 * 4 + k % 32 // 8
    nibbles = weight.codes.new_zeros(outputs // 4, 4 * inputs)
    nibbles[n // 4, place] = weight.codes
    words = pack_bits(nibbles, 4).view(torch.int16)
    return {"qweight": words, "qzeros": -(scales * zeros).T, "scales": scales.T}


def model_and_twin(root, version):
    """A model in this layout, and the same weights in one that we write."""
    target = "marlin" if version == "marlin" else "awq"
    wide = {"hidden_size": 256, "num_key_value_heads": 4}  # Marlin's tiles
    twin = quantized(root, "qwen2", wide, target=target, group_size=128)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": version}
    folder = relabelled(twin, root / version, settings | {"zero_point": version != "marlin"})
    checkpoint, tensors = Checkpoint(twin), load_file(twin / "model.safetensors")
    for name in checkpoint.layers:
        weight = checkpoint.weight(name)
        for suffix in write_layer(target, weight):
            del tensors[f"{name}.{suffix}"]
        tensors |= {f"{name}.{k}": v.contiguous() for k, v in stored(weight, version).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder, twin

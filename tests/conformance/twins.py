"""A model packed as quantizers pack it, and its dense twin in the form that Transformers saves."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from quantdock.checkpoint.formats import quantization_config, write_layer
from tests.models import round_affine, save_dense

BITS = 4
GROUP_SIZE = 32


def write_twins(model, root, processor=None):
    from transformers.pytorch_utils import Conv1D

    dense, packed = root / "dense", root / "packed"
    save_dense(model, dense)
    if processor:
        processor.save_pretrained(dense)
    shutil.copytree(dense, packed)
    # Saving renames, so a tensor's module is recognised by its numbers.
    kinds = {
        _fingerprint(parameter): type(module)
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
        if parameter.ndim == 2
    }
    tensors, stored = load_file(dense / "model.safetensors"), {}
    if re.match("CLIP|Siglip", type(getattr(model.config, "vision_config", None)).__name__):
        tensors = _as_published(tensors)

    def pack(layer, matrix):
        weight = round_affine(matrix, BITS, GROUP_SIZE)
        stored.update({f"{layer}.{s}": t for s, t in write_layer("gptq", weight).items()})
        matrix.copy_(weight.dequantize())

    hidden = getattr(model.config.get_text_config(), "hidden_size", None)
    for name, tensor in tensors.items():
        kind = kinds.get(_fingerprint(tensor), torch.nn.Linear)  # or else a part of a fused one
        is_linear = issubclass(kind, torch.nn.Linear | Conv1D) and name.endswith(".weight")
        fits = re.search(r"\.\d+\.", name) and not any(size % 32 for size in tensor.shape[-2:])
        if fits and tensor.ndim == 2 and is_linear:
            pack(name.removesuffix(".weight"), tensor.T if kind is Conv1D else tensor)
        elif fits and tensor.ndim == 3 and re.search(r"experts\.(gate_up|down)_proj$", name):
            for layer, matrix in _experts(name, tensor, hidden, f"{name}_bias" in tensors):
                pack(layer, matrix)
        else:
            stored[name] = tensor
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((dense / "config.json").read_text())
    config["quantization_config"] = quantization_config("gptq", BITS, GROUP_SIZE)
    (packed / "config.json").write_text(json.dumps(config))
    return dense, packed


def _as_published(tensors):
    """Transformers 5 saves CLIP and SigLIP towers without a level that vLLM expects."""
    tower = r"\bvision_tower\.(?=embeddings\.|encoder\.layers\.|p(re|ost)_laye?rnorm|head\.)"
    return {re.sub(tower, "vision_tower.vision_model.", name): t for name, t in tensors.items()}


def _fingerprint(tensor):
    return tuple(tensor.flatten()[:4].tolist())


def _experts(name, stacked, hidden, is_interleaved):
    """Views of each expert's matrices, under the names that vLLM knows them by."""
    owner, _, product = name.rpartition(".")
    is_down = product == "down_proj"
    stacked = stacked if stacked.shape[1 if is_down else 2] == hidden else stacked.mT
    for i, matrix in enumerate(stacked):
        if is_down or is_interleaved:
            yield f"{owner}.{i}.{product}", matrix
        else:
            yield from zip(
                (f"{owner}.{i}.gate_proj", f"{owner}.{i}.up_proj"), matrix.chunk(2), strict=True
            )

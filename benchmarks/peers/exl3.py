"""EXL3 by ExLlamaV3's quantizer, as GPTQModel ships it. Needs a GPU and nvcc.

GPTQModel's own loop takes only multiples of 128, so this one pads, as ExLlamaV3's does.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer

SETTINGS = {"apply_out_scales": None, "sigma_reg": 0.025, "seed": 787, "mul1": True}


@torch.no_grad()
def exl3(model: str, bits: int, windows: torch.Tensor, output: Path) -> None:
    from gptqmodel.exllamav3.modules.quant.exl3_lib.quantize import quantize_exl3

    network = AutoModelForCausalLM.from_pretrained(model)
    network.save_pretrained(output)
    AutoTokenizer.from_pretrained(model).save_pretrained(output)
    tensors, device = load_file(output / "model.safetensors"), torch.device("cuda", 0)
    network.to(device, torch.float32)
    for number, block in enumerate(network.model.layers):
        layers = {n: m for n, m in block.named_modules() if isinstance(m, torch.nn.Linear)}
        moments = {}

        def record(layer: torch.nn.Module, inputs: tuple, moments: dict = moments) -> None:
            x = pad(inputs[0].flatten(0, 1), (0, -layer.in_features % 128))
            moments[layer] = {"H": x.T @ x, "count": len(x), "finalized": False}

        hooks = [layer.register_forward_pre_hook(record) for layer in layers.values()]
        network.model(windows.to(device))
        for hook in hooks:
            hook.remove()
        for name, layer in layers.items():
            (outputs, inputs), prefix = layer.weight.shape, f"model.layers.{number}.{name}"
            padded = pad(layer.weight, (0, -inputs % 128, 0, -outputs % 128)).T.contiguous()
            settings = SETTINGS | {"K": bits, "devices": [device]}
            rounded, _, packed = quantize_exl3(padded, moments[layer], settings, True)
            layer.weight.copy_(rounded.T[:outputs, :inputs])
            del tensors[f"{prefix}.weight"]
            tensors |= {f"{prefix}.{suffix}": tensor.cpu() for suffix, tensor in packed.items()}
    save_file(tensors, output / "model.safetensors", {"format": "pt"})
    config = json.loads((output / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "exl3", "bits": bits, "codebook": "mul1"}
    (output / "config.json").write_text(json.dumps(config))

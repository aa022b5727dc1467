"""EXL3 folders laid out as ExLlamaV3 saves them, and their dense twins by GPTQModel's decoder.

Any bits are a valid trellis, so these are random. tests/published/exl3 has real ones.
"""

import itertools
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from tests.models import save_dense, tiny_model

MULTIPLIERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
CODEBOOKS = ("3inst", *MULTIPLIERS)
# No size is a multiple of 128, and two ranks share a block of every layer.
PADDED = {"hidden_size": 192, "intermediate_size": 320, "vocab_size": 288}


def layer(outputs, inputs, bits, codebook, seed=0):
    """Tensors by suffix. The padding is as loud as the rest, so that reading any of it shows."""
    generator = torch.Generator().manual_seed(seed)
    rows, columns = outputs + -outputs % 128, inputs + -inputs % 128
    shape = columns // 16, rows // 16, 16 * bits
    tensors = {
        "trellis": torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16),
        "suh": (torch.randn(columns, generator=generator) / inputs**0.5).half(),
        "svh": torch.randn(rows, generator=generator).half(),
    }
    if codebook in MULTIPLIERS:
        tensors[codebook] = torch.tensor(MULTIPLIERS[codebook], dtype=torch.uint32).view(torch.int)
    return tensors


def oracle(tensors):
    """The dense [outputs, inputs] matrix, padding included."""
    from gptqmodel.nn_modules.exllamav3_torch import ExllamaV3TorchLinear

    inputs, outputs = (16 * tiles for tiles in tensors["trellis"].shape[:2])
    module = ExllamaV3TorchLinear.from_tensors(
        in_features=inputs, out_features=outputs, name="layer", tensors=tensors
    )
    return module.get_weight_tensor().T


def folder(root, family="llama", codebook="mul1", widths=range(1, 9), **shape):
    """The widths take turns. The head is packed even if the config ties it, as ExLlamaV3 does."""
    path = save_dense(tiny_model(family, **shape), root / "exl3")
    shutil.copytree(path, root / "shapes")
    tensors, storage = load_file(path / "model.safetensors"), {}
    table = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    tensors.setdefault("lm_head.weight", table)
    matrices = [n.removesuffix(".weight") for n, tensor in tensors.items() if tensor.ndim == 2]
    names = sorted(name for name in matrices if "embed" not in name and not name.endswith(".gate"))
    for seed, (name, bits) in enumerate(zip(names, itertools.cycle(widths))):
        packed = layer(*tensors.pop(f"{name}.weight").shape, bits, codebook, seed)
        if (bias := tensors.get(f"{name}.bias")) is not None:
            packed["bias"] = pad(bias, (0, -len(bias) % 128)).half()
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in packed.items()}
        stored = {f"{name}.{suffix}": {"shape": list(t.shape)} for suffix, t in packed.items()}
        storage[name] = {"stored_tensors": stored, "quant_format": "exl3", "bits_per_weight": bits}
    if json.loads((path / "config.json").read_text()).get("tie_word_embeddings"):
        head = {n.removeprefix("lm_head."): t for n, t in tensors.items() if "lm_head." in n}
        table.copy_(oracle(head)[: len(table), : table.shape[1]])
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "exl3", "version": "1.4.1", "bits": 4.15, "head_bits": 6}
    settings |= {"calibration": {"rows": 250, "cols": 2048}, "out_scales": "always"}
    settings["codebook"] = codebook
    config = json.loads((path / "config.json").read_text()) | {"quantization_config": settings}
    (path / "config.json").write_text(json.dumps(config))
    side = json.dumps(settings | {"tensor_storage": storage})
    (path / "quantization_config.json").write_text(side)
    return path


def twin(path):
    """Stock Transformers, on weights that none of our code has touched."""
    from transformers import AutoModelForCausalLM

    dense, packed = path.with_name("shapes"), load_file(path / "model.safetensors")
    tensors = load_file(dense / "model.safetensors")
    table = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    for name, tensor in ({"lm_head.weight": table} | tensors).items():
        prefix = name.removesuffix("weight")
        own = {n.removeprefix(prefix): t for n, t in packed.items() if n.startswith(prefix)}
        stored = oracle(own) if "trellis" in own else packed[name].float()
        tensors[name] = stored[tuple(map(slice, tensor.shape))].contiguous()
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    options = {"attn_implementation": "eager", "tie_word_embeddings": False}
    return AutoModelForCausalLM.from_pretrained(dense, **options).eval()

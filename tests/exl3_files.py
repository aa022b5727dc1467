"""EXL3 folders laid out as ExLlamaV3 saves them, and their dense twins by GPTQModel's decoder.

Any bits are a valid trellis, so these are random. tests/published/exl3 has real ones. That decoder
knows neither half-bit widths nor embeddings, whose windows are read here a bit at a time.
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
HALF_WIDTHS = (1.5, 2.5, 3.5)
# No size is a multiple of 128, and two ranks share a block of every layer.
PADDED = {"hidden_size": 192, "intermediate_size": 320, "vocab_size": 288}


def layer(outputs, inputs, bits, codebook, seed=0):
    """Tensors by suffix. The padding is as loud as the rest, so that reading any of it shows."""
    generator = torch.Generator().manual_seed(seed)
    rows, columns = outputs + -outputs % 128, inputs + -inputs % 128
    shape = columns // 16, rows // 16, int(16 * bits)
    tensors = {
        "trellis": torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16),
        "suh": (torch.randn(columns, generator=generator) / inputs**0.5).half(),
        "svh": torch.randn(rows, generator=generator).half(),
    }
    if codebook in MULTIPLIERS:
        tensors[codebook] = torch.tensor(MULTIPLIERS[codebook], dtype=torch.uint32).view(torch.int)
    return tensors


def embedding(tokens, features, bits):
    generator, rings = torch.Generator().manual_seed(bits), -(-features // 256)
    shorts = torch.randint(-(2**15), 2**15, (tokens, rings, 1 + 16 * bits), generator=generator)
    scales = (1 + torch.rand(tokens, rings, generator=generator)) / features**0.5
    shorts[..., 0] = scales.half().view(torch.int16)
    signs = torch.randn(rings, 256, generator=generator).sign().half()
    return {"trellis": shorts.flatten(1).short(), "signs": signs}


def _half_bit_windows(trellis):
    stream = (trellis.view(torch.int32)[..., None] >> torch.arange(31, -1, -1) & 1).flatten(2)
    ends = (trellis.shape[2] // 16 + torch.arange(256) % 2).cumsum(0)
    return sum(stream[..., ends - 1 - bit] << bit for bit in range(16))


def _embedding_oracle(tensors):
    from gptqmodel.nn_modules.exllamav3_torch import _codebook_lut, _hadamard_128

    rings = tensors["trellis"].unflatten(1, (len(tensors["signs"]), -1))
    stream = (rings[..., 1:, None] >> torch.arange(16) & 1).flatten(2)
    bits, places = stream.shape[2] // 256, torch.arange(256)
    windows = sum(stream[..., (places - i // bits) * bits + i % bits] << i for i in range(16))
    values = _codebook_lut("mul1", "cpu", None)[windows].half().float()
    values *= rings[..., :1].view(torch.float16)
    hadamard = torch.kron(torch.tensor([[1, 1], [1, -1]]) / 2**0.5, _hadamard_128("cpu", None))
    return (values @ hadamard * tensors["signs"]).flatten(1)


def oracle(tensors):
    """The dense [outputs, inputs] matrix, padding included."""
    from gptqmodel.nn_modules.exllamav3_torch import ExllamaV3TorchLinear

    if "signs" in tensors:
        return _embedding_oracle(tensors)
    inputs, outputs = (16 * tiles for tiles in tensors["trellis"].shape[:2])
    module = ExllamaV3TorchLinear.from_tensors(
        in_features=inputs, out_features=outputs, name="layer", tensors=tensors
    )
    if tensors["trellis"].shape[2] % 16:
        module._unpack_indices = lambda: _half_bit_windows(tensors["trellis"])
    return module.get_weight_tensor().T


def folder(root, family="llama", codebook="mul1", widths=None, embedding_bits=None, **shape):
    """The widths take turns, and 16 is dense. A tied model gets a head, as from ExLlamaV3."""
    widths = widths or (*range(1, 9), *HALF_WIDTHS * (codebook == "mul1"))
    path = save_dense(tiny_model(family, **shape), root / "exl3")
    shutil.copytree(path, root / "shapes")
    tensors, storage = load_file(path / "model.safetensors"), {}
    table = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    tensors.setdefault("lm_head.weight", table)
    matrices = [n.removesuffix(".weight") for n, tensor in tensors.items() if tensor.ndim == 2]
    names = sorted(name for name in matrices if "embed" not in name and not name.endswith(".gate"))
    for seed, (name, bits) in enumerate(zip(names, itertools.cycle(widths))):
        dense = tensors.pop(f"{name}.weight")
        packed = layer(*dense.shape, bits, codebook, seed)
        if bits == 16:
            packed = {"weight": pad(dense, (0, -dense.shape[1] % 128, 0, -len(dense) % 128)).half()}
        if (bias := tensors.get(f"{name}.bias")) is not None:
            packed["bias"] = pad(bias, (0, -len(bias) % 128)).half()
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in packed.items()}
        stored = {f"{name}.{suffix}": {"shape": list(t.shape)} for suffix, t in packed.items()}
        storage[name] = {"stored_tensors": stored, "quant_format": "exl3", "bits_per_weight": bits}
    if embedding_bits:
        packed = embedding(*tensors.pop("model.embed_tokens.weight").shape, embedding_bits)
        tensors |= {f"model.embed_tokens.{suffix}": t for suffix, t in packed.items()}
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

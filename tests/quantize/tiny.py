"""Small runs of the real driver."""

import pytest
import torch

from quantdock.quantize import driver
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.recipe_file import load_recipe
from tests.vllm_plugin.folders import edited

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3", "opt", "mixtral"]
SMALL = {"group_size": 32, "samples": 16, "sequence_length": 64, "held_out": 2, "distill": 0}
TOKENS = torch.randint(3, 256, (64,), generator=torch.Generator().manual_seed(0))


def with_outliers(model):
    """Real models have a few large input channels, which is all that channel scales can help."""
    for name, parameter in model.named_parameters():
        if name.endswith(("input_layernorm.weight", "self_attn_layer_norm.weight")):
            parameter[::16] += 3
    return model


def in_fp8(dense, root):
    """As DeepSeek publishes, with a twin that owes nothing to our reader."""
    values = {}

    def pack(tensors):
        for name in [n for n in tensors if n.endswith("proj.weight")]:
            blocks = [-(-size // 128) for size in tensors[name].shape]
            scale = tensors[name].abs().max().float() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale.expand(blocks).clone()
            values[name] = (tensors[name].float() * scale).bfloat16()

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    label = {"config": lambda config: config.update(quantization_config=settings)}
    source = edited(dense, root / "fp8", tensors=pack, **label)
    return source, edited(dense, root / "twin", tensors=lambda tensors: tensors.update(values))


def quantize(source, output, *, calibration=None, device="cpu", overwrite=False, **settings):
    settings = SMALL | settings
    settings = {key: value for key, value in settings.items() if value is not None}
    sources = calibration if isinstance(calibration, list) else [calibration] * bool(calibration)
    if settings.get("method") == "rtn":
        del settings["samples"]
    texts = list(map(TextSource, sources))
    run = driver.Run(source, load_recipe(**settings), calibration=texts, device=device)
    # Random models lose far more to rounding than trained ones.
    return run.quantize(output, overwrite, allow_damage=True)


def divergence(original, model, tokens=TOKENS):
    with torch.no_grad():
        true, own = (each(tokens[None]).logits[0].log_softmax(-1) for each in (original, model))
    return float((true.exp() * (true - own)).sum(-1).mean())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stop_at(monkeypatch, method, index, stop):
    """Gives the list of blocks that the method is then asked for."""
    real, seen = driver.METHODS[method], []

    def stopping(task):
        seen.append(task.block.index)
        if seen == list(range(index + 1)):
            stop()
        return real(task)

    monkeypatch.setitem(driver.METHODS, method, stopping)
    return seen


def interrupt():
    raise KeyboardInterrupt


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]

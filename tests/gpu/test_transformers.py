"""Packed models in Transformers, loaded onto a GPU or moved there."""

import pytest
import torch

import quantdock
from quantdock.layers.linear import QuantLinear
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model

pytestmark = pytest.mark.gpu

FORMATS = {"gptq": {"bits": 3, "act_order": True}, "awq": {}, "rotorquant": {"bits": 2}}


@torch.no_grad()
def logprobs(model):
    tokens = torch.arange(5, 90, 3, device=model.device)[None]
    return model(tokens).logits.float().log_softmax(-1).cpu()


def kernels(model):
    return {layer.kernel for layer in model.modules() if isinstance(layer, QuantLinear)}


@pytest.mark.parametrize("target", FORMATS)
def test_a_model_runs_on_the_kernel_of_its_device(tmp_path, target):
    dense = save_dense(tiny_model(hidden_size=256), tmp_path / "dense")
    folder = quantize_folder(dense, tmp_path / target, target, **FORMATS[target])
    loaded = quantdock.load_model(folder, dtype="float16", device_map="cuda")
    on_gpu = logprobs(loaded)
    assert (on_gpu - logprobs(dequantized_model(folder))).abs().mean() < 0.05

    moved = quantdock.load_model(folder, dtype="float16")
    on_cpu = logprobs(moved)
    assert kernels(moved.cuda()) == kernels(loaded) == {"cuda"}
    assert torch.equal(logprobs(moved), on_gpu)
    assert "cuda" not in kernels(moved.cpu())
    assert torch.equal(logprobs(moved), on_cpu)

"""The CUDA kernel's host side, on CPU tensors and a driver that only takes notes."""

import pytest
import torch

from quantdock.kernels import kernel_named
from quantdock.kernels.cuda.large import persistent
from quantdock.kernels.cuda.linear import launches
from quantdock.kernels.cuda.linear.product import FEWEST_PERSISTENT, FEWEST_ROUNDED
from quantdock.kernels.cuda.linear.schedule import rounded_tokens
from quantdock.kernels.cuda.runtime import compiler, driver
from quantdock.layers import experts, linear, operators
from quantdock.layers.warmup import compile_kernels
from quantdock.weight.synthetic import random_weight
from tests.offload.caches import twins

CARDS = {"hopper": (90, 132, 227 << 10), "ampere": (86, 84, 99 << 10)}


@pytest.fixture(params=CARDS)
def compiled(request, monkeypatch):
    """The functions that were compiled, in order."""
    gpu, seen = driver.Gpu(-1, *CARDS[request.param]), []
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda x: x.is_floating_point()))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    for module in linear, experts:
        monkeypatch.setattr(module, "choose_kernel", lambda *_, **__: kernel_named("cuda"))
    monkeypatch.setattr(driver, "gpu_at", lambda index: gpu)
    monkeypatch.setattr(driver, "_call_on", lambda *_: 0)
    for module in launches, persistent:
        monkeypatch.setattr(module, "tensor_map", lambda *_, **__: b"")
    monkeypatch.setattr(
        driver.Function, "compile", lambda f: seen.append(f) or compiler.Module(b"", b"")
    )
    monkeypatch.setattr("quantdock.kernels.cuda.linear.product._multiply_expanded", lambda *_: None)
    return seen


def names(functions):
    return {function.variant.template.removeprefix("quantdock_") for function in functions}


def test_no_batch_compiles_anything_after_the_warm_up(compiled):
    rotated = linear.QuantLinear([random_weight(1024, 256, rotation="rotor")], dtype=torch.float16)
    kinds = [{}] * 60 + [{"bits": 3, "act_order": True}] * 4
    members = [experts.Expert(*[random_weight(128, 128, **kind)] * 3) for kind in kinds]
    mixture = experts.QuantExperts(members, dtype=torch.float16, top_k=2)
    compile_kernels(torch.nn.ModuleList([rotated, mixture]), 1100)
    ready = list(compiled)
    assert {"multiply", "transform", "route", "combine"} <= names(ready)
    x, ids = torch.zeros(1100, 256).half(), torch.zeros(1100, 2, dtype=torch.int32)
    for tokens in range(1, 1101):
        rotated(x[:tokens])
        mixture(x[:tokens, :128], ids[:tokens], ids[:tokens].float())
    assert compiled == ready


@pytest.mark.parametrize("compiled", ["hopper"], indirect=True)
def test_a_gated_layer_compiles_only_in_its_first_call(compiled):
    layer = linear.KernelWeight(random_weight(1024, 256), torch.float16)
    x, settings = torch.zeros(700, 256).half(), ("cuda", list(layer.layout), "silu", 700)
    operators.gated(x[:1], layer.packed, None, *settings)
    ready = list(compiled)
    assert len(ready) > 3 and all("Activation<SILU" in function.variant.name for function in ready)
    for tokens in range(1, 701):
        assert operators.gated(x[:tokens], layer.packed, None, *settings).shape == (tokens, 512)
    assert compiled == ready


@pytest.mark.parametrize("compiled", ["hopper"], indirect=True)
def test_both_sides_of_the_switch_to_8_bits_are_warmed_up(compiled, monkeypatch):
    monkeypatch.setattr(linear, "choose_kernel", lambda *_, **__: kernel_named("cuda-8bit"))
    monkeypatch.setattr(torch.cuda, "current_stream", torch.cpu.current_stream)
    monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)
    layer = linear.KernelWeight(random_weight(5120, 256), torch.float16)
    compile_kernels(layer, 900)
    ready, x = list(compiled), torch.zeros(900, 256).half()
    assert {"multiply", "round_inputs", "persistent"} == names(ready)
    for tokens in range(1, 901):
        layer(x[:tokens])
    assert compiled == ready
    for fewest in FEWEST_ROUNDED, FEWEST_PERSISTENT:  # or some other shape would pause
        assert rounded_tokens(fewest - 1) < fewest


def test_offloaded_experts_compile_nothing_after_the_warm_up(compiled):
    members = [experts.Expert(*[random_weight(128, 128, rotation="butterfly")] * 3)] * 20
    _, hosted, _ = twins([members] * 3, dtype=torch.float16, top_k=2)
    compile_kernels(torch.nn.ModuleList(hosted), 300)
    ready = list(compiled)
    x, ids = torch.zeros(300, 128).half(), torch.zeros(300, 2, dtype=torch.int32)
    for tokens in range(1, 301, 7):
        hosted[tokens % 3](x[:tokens], ids[:tokens], ids[:tokens].float())
    assert "multiply" in names(ready) and compiled == ready

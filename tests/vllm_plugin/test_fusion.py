"""Which graphs get their activation and norm fused. tests/gpu runs the CUDA kernels."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from quantdock.kernels.reference import ReferenceKernel
from quantdock.layers.linear import QuantLinear
from quantdock.weight.synthetic import random_weight
from vllm_plugin.speed.fusion import fuse_gates
from vllm_plugin.speed.norms import fuse_norms

HALF = 32


def chunks(y, x):
    gate, up = y.chunk(2, -1)
    return up * torch.nn.SiLU()(gate)


def overwrites_the_inputs(y, x):
    x.zero_()
    return silu(y[:, :HALF]) * y[:, HALF:]


def clamps_in_place(y, x):
    gate, up = y.split(HALF, 1)
    up.clamp_(max=0.1)
    return silu(gate) * up


def reads_the_gate_again(y, x):
    gate = silu(y[:, :HALF])
    return gate * y[:, HALF:] + gate


FUSED = {
    "silu": lambda y, x: silu(y[..., : y.shape[-1] // 2]) * y[..., y.shape[-1] // 2 :],
    "gelu": lambda y, x: gelu(y[:, :HALF]) * y[:, HALF:],
    "gelu_tanh": lambda y, x: gelu(y[:, :HALF], approximate="tanh") * y[:, -HALF:],
    "chunks": chunks,
    "a_batch_of_one": lambda y, x: chunks(y.view(1, len(x), -1), x),
    "overwrites_the_inputs": overwrites_the_inputs,
}
LEFT = {
    "gate_last": lambda y, x: silu(y[:, HALF:]) * y[:, :HALF],
    "one_half_twice": lambda y, x: silu(y[:, :HALF]) * y[:, :HALF],
    "interleaved": lambda y, x: silu(y[:, ::2]) * y[:, 1::2],
    "quarters": lambda y, x: silu(y[:, :16]) * y[:, HALF:48],
    "first_token": lambda y, x: silu(y[:1, :HALF]) * y[:, HALF:],
    "another_function": lambda y, x: y[:, :HALF].relu() * y[:, HALF:],
    "another_tensor": lambda y, x: silu(y[:, :HALF]) * x[:, HALF:],
    "adapter": lambda y, x: chunks(y + x, x),
    "reads_the_product_again": lambda y, x: chunks(y, x) + y[:, :1],
    "reads_the_gate_again": reads_the_gate_again,
    "clamps_in_place": clamps_in_place,
    "broadcast": lambda y, x: silu(y[None, :, :HALF]) * y[:, None, HALF:],
    "half_rows": lambda y, x: chunks(y.view(-1, HALF), x),
    "columns_in_another_order": lambda y, x: chunks(y[:, torch.arange(2 * HALF).flip(0)], x),
    "columns_from_a_list": lambda y, x: chunks(y[:, [*range(1, 2 * HALF), 0]], x),
    "tokens_in_another_order": lambda y, x: chunks(y[x[:, 0].argsort()], x),
    "a_number": lambda y, x: silu(y[:, :HALF]) * 2,
}


def fused_in(after):
    """How many were fused. The results must not change."""
    weight, counts = random_weight(2 * HALF, 2 * HALF, 4, 32), []
    layer = QuantLinear([weight], torch.randn(2 * HALF), dtype=torch.float32, kernel="reference")

    def backend(module, inputs):
        counts.append(fuse_gates(module, 8))
        assert ("quantdock.gated" in module.code) == bool(counts[-1])
        return module

    def mlp(x):
        return after(layer(x), x)

    torch.compiler.reset()
    compiled = torch.compile(mlp, backend=backend, fullgraph=True)
    for tokens in 5, 11:
        x = torch.randn(tokens, 2 * HALF)
        torch._dynamo.mark_dynamic(copy := x.clone(), 0)
        with torch.no_grad():
            torch.testing.assert_close(compiled(copy), mlp(x))
    [count] = counts
    return count


@pytest.mark.parametrize("name", [*FUSED, *LEFT])
def test_only_an_activation_of_the_two_halves_is_fused(name, monkeypatch):
    monkeypatch.setattr(ReferenceKernel, "fuses_gate", lambda *_: True)
    assert fused_in((FUSED | LEFT)[name]) == (name in FUSED)


def test_a_kernel_that_does_not_ask_for_it_keeps_its_graph():
    assert fused_in(FUSED["silu"]) == 0


NORMED = {
    "a_projection": (1, lambda layer, x, residual: (layer(x), residual)),
    "an_mlp": (1, lambda layer, x, residual: (FUSED["silu"](layer(x), x), residual * 2)),
    "no_residual_after": (1, lambda layer, x, residual: layer(x)),
    "the_residual_first": (1, lambda layer, x, residual: residual.sin() + layer(x)),
    "a_second_reader": (0, lambda layer, x, residual: layer(x) + x),
    "a_later_bias": (0, lambda layer, x, residual: layer(x, residual[0])),
    "only_the_residual": (0, lambda layer, x, residual: layer(residual)),
    "changed_between": (0, lambda layer, x, residual: layer(x.mul_(2))),
}


@pytest.mark.parametrize("name", [*NORMED, "wide_scales", "part_of_the_row"])
@pytest.mark.parametrize("model", ["vllm", "transformers"])
def test_only_a_norm_that_one_projection_reads_is_fused(model, name, monkeypatch):
    ops = pytest.importorskip("vllm.ir").ops

    def norm(x, residual, scales, *settings):
        if model == "vllm":
            return ops.fused_add_rms_norm(x, residual, scales.data, *settings)
        total = x[None] + residual[None]
        return ops.rms_norm(total, scales.data, *settings).view(-1, 64), total[0]

    for hook in "fuses_gate", "fuses_norm":
        monkeypatch.setattr(ReferenceKernel, hook, lambda *_: True)
    wanted, after = NORMED.get(name, (0, NORMED["a_projection"][1]))
    layer = QuantLinear([random_weight(64, 64, 4, 32)], dtype=torch.float32, kernel="reference")
    scales, counts = torch.rand(64).to(torch.float64 if name == "wide_scales" else None), []

    def backend(module, inputs):
        fuse_gates(module, 8)
        counts.append(fuse_norms(module, 8))
        assert ("quantdock.normed" in module.code) == bool(counts[-1])
        return module

    def block(x, residual):
        part = 32 if name == "part_of_the_row" else None
        return after(layer, *norm(x, residual, scales, 0.1, part))

    torch.compiler.reset()
    with torch.no_grad():
        inputs = torch.randn(5, 64), torch.randn(5, 64)
        torch._dynamo.mark_dynamic(inputs[0], 0), torch._dynamo.mark_dynamic(inputs[1], 0)
        compiled = torch.compile(block, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(*inputs), block(*inputs))
    assert counts == [wanted]

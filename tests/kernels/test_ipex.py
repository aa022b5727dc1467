"""The IPEX kernel. `make test-ipex` runs the tests that need IPEX itself."""

import copy
import sys
from dataclasses import replace

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.kernels import choose_kernel, ipex
from quantdock.layers.linear import QuantLinear
from quantdock.weight.sharding import cut_inputs
from quantdock.weight.synthetic import random_weight

CPU, XPU = torch.device("cpu"), torch.device("xpu")
UNUSABLE = ipex.version_refusal(ipex._installed_version(), torch.__version__)
needs_ipex = pytest.mark.skipif(UNUSABLE is not None, reason=str(UNUSABLE))


def with_zero_point_16(weight):
    return replace(weight, zeros=weight.zeros + 1)


WEIGHTS = {
    "group 128": lambda: random_weight(256, 512, 4, 128),
    "group 32": lambda: random_weight(64, 192, 4, 32),
    "one group": lambda: random_weight(64, 576, 4, -1),
    "short last group": lambda: random_weight(192, 576, 4, 128),
    "odd outputs": lambda: random_weight(50, 128, 4, 64),
    "act-order": lambda: random_weight(96, 256, 4, 64, act_order=True),
    "act-order shard": lambda: cut_inputs(random_weight(96, 256, 4, 64, act_order=True), 128, 256),
    "zero point 16": lambda: with_zero_point_16(random_weight(64, 320, 4, 128)),
}


@pytest.fixture(autouse=True)
def no_forced_kernel(monkeypatch):
    monkeypatch.delenv("QUANTDOCK_KERNEL", raising=False)


@pytest.mark.parametrize(
    ("ipex_version", "torch_version", "complaint"),
    [
        ("2.7.0+cpu", "2.7.1+cu126", None),
        ("2.8.10+xpu", "2.8.0", None),
        (None, "2.8.0", "not installed"),
        ("2.8.0", "2.14.0", "needs torch 2.8, not 2.14.0"),
        ("2.3.100", "2.3.1", "not supported"),
    ],
)
def test_versions_are_compared(ipex_version, torch_version, complaint):
    reason = ipex.version_refusal(ipex_version, torch_version)
    assert reason is None if complaint is None else complaint in reason


def test_an_ipex_for_another_torch_is_never_imported(monkeypatch):
    other = "2.8.0" if torch.__version__.startswith("2.7.") else "2.7.0"
    monkeypatch.setattr(ipex, "_installed_version", lambda: other)
    monkeypatch.setattr(ipex, "_import_refusal", ipex._import_refusal.__wrapped__)
    monkeypatch.setitem(sys.modules, "intel_extension_for_pytorch", None)
    layout = WEIGHTS["group 32"]().layout
    assert choose_kernel(layout, XPU, torch.float16).name == "reference"
    with pytest.raises(QuantdockError, match=f"IPEX {other} needs torch"):
        choose_kernel(layout, CPU, torch.bfloat16, "ipex")


@pytest.mark.parametrize("options", [{"bits": 3}, {"bits": 8}, {"rotation": "butterfly"}])
def test_other_weights_are_refused_by_name(options):
    with pytest.raises(QuantdockError, match="only 4-bit weights with zero points"):
        QuantLinear([random_weight(32, 128, **options)], dtype=torch.bfloat16, kernel="ipex")


def test_a_working_ipex_is_the_default_only_on_an_intel_gpu(monkeypatch):
    monkeypatch.setattr(ipex.KERNEL, "refusal", lambda *_: None)
    layout = WEIGHTS["group 32"]().layout
    assert choose_kernel(layout, CPU, torch.float32).name == "cpu"
    assert choose_kernel(layout, CPU, torch.float64).name == "reference"  # IPEX would use bfloat16
    assert choose_kernel(layout, XPU, torch.float16).name == "ipex"


@needs_ipex
def test_a_shape_that_ipex_gets_wrong_is_refused(monkeypatch):
    monkeypatch.setattr(ipex, "_AWQ_ORDER", list(range(8)))
    layout = random_weight(160, 96, 4, 32).layout
    assert "misreads" in ipex.KERNEL.refusal(layout, CPU, torch.bfloat16)


@needs_ipex
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("case", WEIGHTS)
def test_product_matches_the_dequantized_weight_with_the_bias_once(case, dtype):
    weight = WEIGHTS[case]()
    generator = torch.Generator().manual_seed(0)
    bias = torch.randn(weight.out_features, generator=generator).to(dtype)
    layer = QuantLinear([weight], bias, dtype=dtype, kernel="ipex")
    assert layer.kernel == "ipex"
    for tokens in (0, 1, 5, 70):
        x = (torch.randn(tokens, weight.in_features, generator=generator) + 0.5).to(dtype)
        expected = x.float() @ weight.dequantize().T + bias
        result = layer(x)
        assert (result.shape, result.dtype) == (expected.shape, dtype)
        assert (result - expected).norm() <= 8e-3 * expected.norm()


@needs_ipex
@pytest.mark.parametrize("case", WEIGHTS)
def test_unpacking_gives_the_same_integers(case):
    weight = WEIGHTS[case]()
    unpacked = QuantLinear([weight], dtype=torch.bfloat16, kernel="ipex").parts[0].unpack()
    for name in ("codes", "scales", "zeros"):
        assert torch.equal(getattr(unpacked, name), getattr(weight, name)), name


@needs_ipex
def test_copies_and_compiled_graphs_keep_the_prepacked_weight():
    layer = QuantLinear([WEIGHTS["group 32"]()], dtype=torch.bfloat16, kernel="ipex")
    x = torch.randn(3, 192, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = layer(x)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), expected)
    duplicate = copy.deepcopy(layer)
    del layer
    assert torch.equal(duplicate(x), expected)

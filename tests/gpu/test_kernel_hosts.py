"""vLLM's own kernels, given our weights."""

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.layers.linear import QuantLinear
from quantdock.weight.synthetic import random_weight
from vllm_plugin.host_kernels import register_host_kernels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("name", "bits"), [("humming", 3), ("marlin", 4), ("machete", 4)])
def test_a_host_kernel_serves_act_order_and_zero_points_only_when_named(name, bits):
    pytest.importorskip("vllm")
    if name == "machete" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Machete needs Hopper")
    register_host_kernels()
    weight = random_weight(256, 512, bits, act_order=True, device="cuda")
    bias = torch.randn(256, device="cuda").half()
    assert QuantLinear([weight], dtype=torch.float16).kernel == "cuda"
    layer = QuantLinear([weight], bias, dtype=torch.float16, kernel=name)
    assert layer.kernel == name
    for tokens in 0, 1, 70:
        x = torch.randn(tokens, 512, device="cuda").half()
        expected = x.float() @ weight.dequantize().T + bias
        assert (layer(x) - expected).norm() <= 2e-3 * expected.norm()

    weight.zeros[0, 0] = 1 << bits
    with pytest.raises(QuantdockError, match="cannot hold a zero point"):
        QuantLinear([weight], dtype=torch.float16, kernel=name)

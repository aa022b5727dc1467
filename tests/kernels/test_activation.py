"""The activations that fused kernels are tested against."""

import pytest
import torch

from quantdock.kernels.activation import ACTIVATIONS, Activation


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_limit_of_zero_is_none_as_in_model_configs(name):
    gate, up = 5 * torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Activation(name, 0.0).apply(gate, up), Activation(name).apply(gate, up))

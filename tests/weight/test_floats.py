import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.layers.linear import QuantLinear
from quantdock.weight import FLOAT_NAMES, floats
from quantdock.weight.sharding import cut_inputs, cut_outputs, join_outputs
from quantdock.weight.synthetic import random_float_weight

DECODINGS = st.sampled_from(list(FLOAT_NAMES))


@given(st.floats(2.0**-20, 2.0**30, width=32))
def test_every_scale_byte_comes_back(divisor):
    every = torch.arange(255, dtype=torch.uint8)[None]
    assert torch.equal(floats.mxfp4_scales(every).double(), 2 ** (every.double() - 127))
    assert torch.equal(floats.mxfp4_scale_bytes(floats.mxfp4_scales(every)), every)
    finite, divisors = every[:, :127], torch.tensor([divisor])
    scales = floats.nvfp4_scales(finite, divisors)
    assert torch.equal(floats.nvfp4_scale_bytes(scales, divisors), finite)


@given(DECODINGS, st.integers(0, 255), st.integers(1, 256), st.integers(1, 23))
def test_cuts_and_joins_change_no_number(decoding, start, width, row):
    weight = random_float_weight(24, 256, decoding, 128)
    dense, stop = weight.dequantize(), min(256, start + width)
    shard = cut_inputs(weight, start, stop)
    assert shard.decoding == decoding
    assert torch.equal(shard.dequantize(), dense[:, start:stop])
    (joined,) = join_outputs([cut_outputs(weight, row, 24), cut_outputs(weight, 0, row)])
    assert torch.equal(joined.dequantize(), dense.roll(-row, 0))
    if weight.divisors is not None:
        assert torch.equal(joined.divisors, weight.divisors.roll(-row))


@pytest.mark.parametrize("decoding", FLOAT_NAMES, ids=FLOAT_NAMES.values())
def test_a_layer_multiplies_and_gives_its_weight_back(decoding):
    weight, x = random_float_weight(40, 256, decoding), torch.randn(3, 256)
    layer = QuantLinear([weight], dtype=torch.float32, kernel="reference")
    torch.testing.assert_close(layer(x), x @ weight.dequantize().T)
    assert 0.3 < layer(x).std() < 3
    assert torch.equal(layer.half().parts[0].unpack().dequantize(), weight.dequantize())

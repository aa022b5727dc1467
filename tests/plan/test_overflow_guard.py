import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.hosting.plan.float16 import FLOAT16_MAX, check_packed_fits_float16, fitting_float16
from quantdock.hosting.plan.overflow_guard import OverflowGuard, residual_scale
from tests.models import round_affine, tiny_model
from tests.plan.gemmas import all_logprobs, overflowing, relative_error


def guarded(model):
    model = copy.deepcopy(model)
    guard = OverflowGuard(model.model)
    guard.calibrate(guard.gain_sums())
    return model


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_the_function_and_the_parameter_names_stay_the_same(family):
    model = overflowing(family, rms_norm_eps=0.1)  # large enough to matter
    twin = guarded(model)
    assert twin.model.residual_guard.scale < 1 / 8
    assert twin.state_dict().keys() == model.state_dict().keys()
    assert relative_error(all_logprobs(twin), all_logprobs(model)) < 1e-5


def test_a_compiled_graph_holds_no_scale():
    """vLLM reuses a cached graph for other weights at the same path."""
    norm = guarded(tiny_model("gemma2", rms_norm_eps=1.0)).model.norm
    x = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
    graphs = []
    compiled = torch.compile(norm, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    before = compiled(x)
    norm.guard.scale /= 64
    assert torch.equal(compiled(x / 64), before)
    assert len(graphs) == 1


def test_only_decoders_with_post_norms_fit():
    assert OverflowGuard.fits(tiny_model("gemma2").model)
    assert not OverflowGuard.fits(tiny_model("llama").model)


@given(hidden=st.integers(1, 6000), norms=st.integers(1, 128), gain=st.floats(0, FLOAT16_MAX))
def test_the_worst_input_stays_in_range(hidden, norms, gain):
    scale = residual_scale(torch.full((hidden,), gain * norms))
    stream = torch.tensor(FLOAT16_MAX * scale).half()
    for _ in range(norms):  # every norm puts all of its output in one channel
        stream += torch.tensor(hidden**0.5 * gain * scale).half()
    assert FLOAT16_MAX / 4 < stream < FLOAT16_MAX


def test_a_gain_that_is_not_finite_is_refused():
    with pytest.raises(QuantdockError, match="not finite"):
        residual_scale(torch.tensor([1.0, float("nan")]))


@pytest.mark.parametrize("value", [7e4, -7e4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_weight_beyond_float16_is_named(value, dtype):
    with pytest.raises(QuantdockError, match=r"mlp\.weight holds 7.*--dtype float32"):
        list(fitting_float16([("mlp.weight", torch.tensor([0, value], dtype=dtype))]))


def test_what_fits_or_is_never_cast_passes():
    tensors = {
        "a.weight": torch.tensor([FLOAT16_MAX]),
        "a.bias": torch.empty(0),
        "a.qweight": torch.tensor([1 << 30]),
        "attention.masked_bias": torch.tensor(-1e9),
    }
    assert list(dict(fitting_float16(tensors.items()))) == list(tensors)


def test_a_packed_weight_is_judged_by_what_it_decodes_to():
    dense = torch.zeros(8, 32)
    dense[0, :2] = torch.tensor([-6e4, 6e4])
    check_packed_fits_float16("up_proj", round_affine(dense, 4, 32))
    with pytest.raises(QuantdockError, match="up_proj holds 1"):
        check_packed_fits_float16("up_proj", round_affine(2 * dense, 4, 32))

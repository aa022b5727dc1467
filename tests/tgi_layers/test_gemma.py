"""Gemma's soft cap and its overflow in float16, in the real TGI."""

from unittest import mock

import pytest

from tests.models import dequantized_model, quantize_folder, save_dense
from tests.plan.gemmas import overflowing
from tests.tgi_layers import real, tiny
from tests.tgi_layers.layers import (
    edit_config,
)
from tests.tgi_layers.tiny import NO_WINDOW, TOLERANCE, quantized
from tgi_layers.shard import planning

pytestmark = [pytest.mark.engine, real.needs_server]
exact_arithmetic = tiny.exact_arithmetic


def test_the_soft_cap_is_applied(tmp_path):
    config = NO_WINDOW | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}
    folder = quantized(tmp_path, "gemma2", config, bits=3)
    generation = real.run(real.load(folder))
    assert generation.error(dequantized_model(folder)) < TOLERANCE
    edit_config(folder, {"attn_logit_softcapping": None})
    assert generation.error(dequantized_model(folder)) > 10 * TOLERANCE


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_gemma_that_overflows_float16_is_guarded(family, packed, tmp_path):
    folder = save_dense(overflowing(family, **NO_WINDOW), tmp_path / "dense")
    folder = quantize_folder(folder, tmp_path / "packed", bits=3) if packed else folder
    reference = dequantized_model(folder)
    with mock.patch.object(planning, "apply_overflow_guard"):
        assert real.run(real.load(folder)).logprobs.isnan().any()
    in_bfloat16 = real.run(real.load(folder, dtype="bfloat16")).error(reference)
    assert real.run(real.load(folder)).error(reference) < min(in_bfloat16, TOLERANCE)

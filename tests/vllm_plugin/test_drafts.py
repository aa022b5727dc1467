"""Each layer of a draft, and a shortcut of DeepSeek's that only a GPU takes."""

from functools import partial

import pytest
import torch

from tests import engines
from tests.conformance import loaded
from tests.conformance.sweep import ENVIRONMENT, WORKS, check
from tests.vllm_plugin import drafts

pytestmark = pytest.mark.engine

DEEPSEEK = partial(drafts.mtp_after_the_layers, architecture="DeepseekV3ForCausalLM")


@pytest.mark.parametrize(
    ("build", "part", "is_4_bit"),
    [
        (drafts.eagle, "qkv_proj", False),
        (drafts.mtp, "experts", False),
        pytest.param(partial(drafts.mtp, is_packed=True), "experts", True, marks=pytest.mark.slow),
        pytest.param(DEEPSEEK, "experts", True, marks=pytest.mark.slow),
    ],
)
def test_each_layer_of_a_draft_is_its_dense_twins(tmp_path, build, part, is_4_bit):
    (found, _, (packed_layers, _)), (expected, *_) = (
        engines.run(loaded.weights, *case, env=ENVIRONMENT).value for case in build(tmp_path)
    )
    assert bool(packed_layers) == is_4_bit
    own = [name for name in expected if ".layers." in name or name.endswith(".fc")]
    assert any(name.endswith(part) for name in own)
    for name in own:
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-4, msg=name)


def take_deepseeks_shortcut():
    """vLLM takes it on Hopper for a bfloat16 layer of 2112 x 7168."""
    from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear as Layer

    build = Layer.__init__

    def with_the_shortcut(self, *arguments, **options):
        build(self, *arguments, **options)
        assert self._use_min_latency_gemm is False
        self._use_min_latency_gemm = True

    Layer.__init__ = with_the_shortcut


def test_deepseeks_shortcut_for_a_dense_weight_is_switched_off():
    outcome = check("DeepseekV3ForCausalLM", take_deepseeks_shortcut)
    assert outcome.verdict == WORKS and "text" in outcome.compared, outcome

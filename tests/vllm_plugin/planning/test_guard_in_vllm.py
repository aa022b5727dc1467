"""Gemmas that overflow float16, in real vLLM."""

import copy
import functools
import re
from types import SimpleNamespace

import pytest

from tests import engines
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.plan.gemmas import TOKENS, all_logprobs, logprob_rows, overflowing, relative_error

pytestmark = pytest.mark.engine


def served_logprobs(llm):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, prompt_logprobs=256, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": TOKENS}, params, use_tqdm=False)
    return logprob_rows(output.prompt_logprobs[1:])


def load(folder, **options):
    defaults = {"dtype": "float16", "max_logprobs": 256, "enforce_eager": True}
    return engines.load(folder, **(defaults | options))


def serve(folder, **options):
    return engines.run(lambda: served_logprobs(load(folder, **options)))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    @functools.cache
    def make(family):
        model = overflowing(family)
        assert all_logprobs(copy.deepcopy(model).half()).isnan().any()
        folder = save_dense(copy.deepcopy(model).bfloat16(), tmp_path_factory.mktemp(family))
        reference = all_logprobs(model)
        in_bfloat16 = relative_error(serve(folder, dtype="bfloat16").value, reference)
        return SimpleNamespace(folder=folder, reference=reference, in_bfloat16=in_bfloat16)

    return make


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {}),
        ("gemma3", {}),
        ("gemma2", {"model_impl": "transformers", "pipeline_parallel_size": 2}),
        ("gemma3", {"model_impl": "transformers"}),
        ("gemma3", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_float16_is_closer_to_float32_than_bfloat16_is(gemma, family, options):
    model = gemma(family)
    result = serve(model.folder, **options)
    error = relative_error(result.value, model.reference)
    print(f"float16 {error:.2%}, bfloat16 {model.in_bfloat16:.2%}")
    assert error < model.in_bfloat16 / 3
    # The first stage alone would need far less, so this also shows that the stages agree.
    assert set(re.findall(r"scaled by 1/(\d+)", result.log)) == {"16"}


def test_a_quantized_model_on_two_ranks(gemma, tmp_path):
    model = gemma("gemma2")
    folder = quantize_folder(model.folder, tmp_path / "gptq", act_order=True)
    result = engines.run(
        lambda: served_logprobs(load(folder, tensor_parallel_size=2)),
        env={"QUANTDOCK_KERNEL": "reference"},
    )
    reference = all_logprobs(dequantized_model(folder))
    assert relative_error(result.value, reference) < model.in_bfloat16 / 3


@pytest.mark.parametrize("packed", [False, True])
def test_a_weight_beyond_float16_is_named(tmp_path, packed):
    model = overflowing("gemma2")
    model.model.layers[1].self_attn.k_proj.weight[3, 5] = 1e5
    folder = save_dense(model.bfloat16(), tmp_path / "dense")
    with pytest.raises(engines.EngineError) as failure:
        serve(quantize_folder(folder, tmp_path / "gptq") if packed else folder)
    assert re.search(r"model\.layers\.1\.self_attn\.k_proj\S* holds 9\d{4}", failure.value.reason)


def test_a_model_that_cannot_be_guarded_is_refused():
    def guard_an_impostor():
        from vllm_plugin.planning.guard import guard_residuals

        model = tiny_model("llama")
        model.config.model_type = "gemma2"
        guard_residuals(model, SimpleNamespace(multimodal_config=None))

    with pytest.raises(engines.EngineError) as failure:
        engines.run(guard_an_impostor)
    assert "cannot be guarded: pass --dtype float32" in failure.value.reason

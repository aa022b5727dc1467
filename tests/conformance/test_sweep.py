"""A sample of the sweep, proof that it can fail, and the newer kinds of layer on the CPU."""

import random
import re

import pytest
import torch

from tests import manual
from tests.conformance import images, loaded
from tests.conformance.sweep import WORKS, WRONG, check, run, twins
from tests.conformance.tiny import tiny
from tests.conformance.twins import write_twins
from tests.models import prompt_logprobs
from tests.vllm_plugin.compare import generate_together

pytestmark = pytest.mark.engine

ROWS = re.findall(r"\| `(\w+)` \|.*?\| (Weights[\w, ]*) \|", manual.read("models.md", "models"))
SAMPLE = random.Random(0).sample(ROWS, 2)


@pytest.mark.parametrize(("architecture", "listed"), SAMPLE)
def test_the_manual_is_right_about(architecture, listed):
    outcome = check(architecture)
    assert outcome.verdict == WORKS, outcome
    assert outcome.compared == listed


@pytest.mark.parametrize(
    "architecture",
    [
        "Gemma3ForConditionalGeneration",
        pytest.param("Gemma4ForConditionalGeneration", marks=pytest.mark.slow),
    ],
)
def test_the_tokens_of_an_image_see_each_other_as_in_transformers(tmp_path, architecture):
    changes = (
        {"text_config": {"use_bidirectional_attention": "vision"}} if "4" in architecture else {}
    )
    dense, packed, _ = run(twins, architecture, tmp_path, changes)
    *prompt, found = run(loaded.outputs_for_an_image, packed)
    wanted = run(images.in_transformers, dense, architecture, *prompt)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)


def skip_the_rotary_permutation():
    from vllm.model_executor.models.llama4 import Llama4ForCausalLM

    Llama4ForCausalLM.permute_qk_weight_for_rotary = lambda self, name, weight: (name, weight)


def test_llama_4_passes_and_fails_once_its_loader_is_broken():
    assert check("Llama4ForCausalLM").verdict == WORKS
    broken = check("Llama4ForCausalLM", skip_the_rotary_permutation)
    assert broken.verdict == WRONG and "qkv_proj" in broken.note


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("Qwen3NextForCausalLM", {}),
        ("DeepseekV3ForCausalLM", {}),
        pytest.param("Qwen3_5ForCausalLM", {}, marks=pytest.mark.slow),
        pytest.param("NemotronHForCausalLM", {}, marks=pytest.mark.slow),
        pytest.param("Mamba2ForCausalLM", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_hybrids_and_latent_attention_match_transformers(tmp_path, architecture, options):
    one_group = {"n_groups": 1, "num_heads": 8, "head_dim": 32} if options else {}
    model = tiny(architecture, **one_group)
    dense, packed = write_twins(model, tmp_path)
    twin = type(model).from_pretrained(dense, dtype=torch.float32, attn_implementation="eager")
    options = options | {"dtype": "float32", "kv_cache_memory_bytes": 64 << 20}
    for tokens, logprobs in run(lambda: generate_together(packed, **options)[0]):
        wanted = prompt_logprobs(twin, tokens)[-len(logprobs) :]
        torch.testing.assert_close(logprobs, wanted, rtol=0, atol=2e-3)

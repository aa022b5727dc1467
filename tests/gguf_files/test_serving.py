"""Files that llama.cpp made, in real vLLM."""

import pytest

from tests import engines
from tests.gguf_files.models import MODELS, file_of, needs_files
from tests.gguf_files.test_converted import loaded, rounded
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, measure, scores_in_turn

pytestmark = [needs_files, pytest.mark.slow, pytest.mark.engine]


REFERENCE = {"QUANTDOCK_KERNEL": "reference"}
GRID_MIXES = "IQ1_M", "IQ3_XXS"
OTHERS = [
    *((name, "Q4_K_M") for name in ("llama3", "qwen3.5-moe", "gemma2", "deepseek-v3")),
    *(("llama", mix) for mix in (*GRID_MIXES, "IQ4_XS", "BF16")),
    *(("gpt-oss", mix) for mix in ("MXFP4_MOE", "F32")),
    ("qwen3.5-moe", "F32"),
]
CASES = [*((name, "Q8_0") for name in MODELS), *OTHERS]


def kernel_for(mix):
    return REFERENCE if mix in GRID_MIXES else EXACT


@pytest.fixture(scope="module")
def on_one_rank(request):
    chosen = (i for i in request.session.items if i.originalname == "test_on_one_rank")
    cases, found = [item.callspec.params for item in chosen], {}
    options = {"dtype": "float32", "max_model_len": 64}
    for env in EXACT, REFERENCE:
        paths = [file_of(**case) for case in cases if kernel_for(case["mix"]) is env]
        found |= engines.run(scores_in_turn, paths, options, env=env).value
    return found


def assert_is_right(scores, name, mix):
    assert not isinstance(scores, str), scores
    dense = rounded(name) if mix == "Q8_0" else loaded(file_of(name, mix), dequantize=True)
    assert scores.error(dense) < FLOAT32_ERROR


@pytest.mark.parametrize(("name", "mix"), CASES)
def test_on_one_rank(name, mix, on_one_rank):
    assert_is_right(scores := on_one_rank[file_of(name, mix)], name, mix)
    if mix not in ("F32", "BF16"):
        assert scores.packed_layers >= {
            "embedding" if name == "gpt-oss" else "embed_tokens",
            "o_proj",
        }


@pytest.mark.parametrize(("name", "mix"), CASES)
def test_on_two_ranks(name, mix):
    scores = measure(file_of(name, mix), kernel_for(mix), tensor_parallel_size=2).value
    assert_is_right(scores, name, mix)

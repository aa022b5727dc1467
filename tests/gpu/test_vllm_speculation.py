"""Each kind of speculation in real vLLM on a GPU, with a packed model and packed drafts."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec

import pytest
import torch

from tests import engines
from tests.vllm_plugin import drafts, speculating

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"),
]

KINDS = ["ngram", "eagle", "draft_model", "mtp"]
SHAPE = {"hidden_size": 512, "intermediate_size": 768}
SMALL = {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 64 << 20}
# Below the batch's limit, which vLLM's warm-up of a draft model would otherwise pass.
GRAPHS = {"mode": 3, "prefill_cudagraph_capture_token_sizes": [32]}
OPTIONS = {"float32": {"enforce_eager": True}, "float16": {"compilation_config": GRAPHS}}


def serve(folder, draft, dtype):
    options = SMALL | OPTIONS[dtype] | {"dtype": dtype, "quantization": "quantdock"}
    llm = speculating.load(folder, draft, **options)
    steps = speculating.quick_and_stock_steps(llm, tokens=60)
    return steps, speculating.drafted_and_accepted(llm), speculating.shortlists(llm)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return drafts.every_kind(tmp_path_factory.mktemp("kinds"), **SHAPE)


@pytest.fixture(scope="module")
def runs(cases, tmp_path_factory):
    """An engine takes a minute or more to start, so those of a dtype start together."""

    @cache
    def started(dtype):
        futures = {}
        for kind in ["none"] * (dtype == "float32") + KINDS:
            env = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
            env["TRITON_F32_DEFAULT"] = "ieee"  # or vLLM's attention multiplies in 19 bits
            futures[kind] = pool.submit(engines.run, serve, *cases[kind], dtype, env=env)
        return futures

    with ThreadPoolExecutor(4) as pool:
        yield lambda dtype, kind: started(dtype)[kind].result()


def greedy_tokens(result):
    """After checking that each of our shortcuts was taken, and changed no token."""
    (quick, stock), (drafted, accepted), _ = result.value
    print(f"{quick[0]} quick steps, {quick[1]} replays, {accepted} of {drafted} drafts accepted")
    assert quick[0] > 50 and quick[1] > 10 and stock[:2] == (0, 0)
    assert quick[2] == stock[2]
    assert drafted / 10 < accepted < drafted
    return quick[2][0]


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_those_without_speculation_in_float32(runs, kind):
    (plain, _), _, _ = runs("float32", "none").value
    assert greedy_tokens(runs("float32", kind)) == plain[2][0]


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_with_our_kernels_in_float16(runs, cases, kind):
    result = runs("float16", kind)
    assert speculating.gaps_to_the_best(cases["none"][0], greedy_tokens(result)).max() < 0.05
    assert result.log.count("; kernel cuda") == 1 + (kind != "ngram")
    assert result.value[2] == (kind != "ngram")
    if torch.cuda.get_device_capability() == (9, 0):  # vLLM does not compile MiMo's MTP block
        assert "small batches attend in one launch" in result.log
        assert "in one launch is off" not in result.log
        assert result.log.count("fused the activations") == 1 + (kind in ("eagle", "draft_model"))

"""The low-bit cache in real vLLM, on whichever device it finds.

The truth is Transformers with exact attention. What rounding may cost is measured there too.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from quantdock.modeling.cache import LowBitCache
from quantdock.modeling.evaluation import load_tokenizer
from tests import engines
from tests.conformance.tiny import tiny
from tests.models import dequantized_model, prompt_logprobs, save_dense, tiny_model
from tests.vllm_plugin import drafts
from tests.vllm_plugin.compare import EXACT, tokens_and_logprobs
from tests.vllm_plugin.folders import quantized

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

ON_GPU = torch.cuda.is_available()
PROMPT = torch.randint(3, 250, (200,), generator=torch.Generator().manual_seed(0)).tolist()
ANSWER = 40
# Chunks of 80: one with nothing before it, one after earlier keys, and one that is short.
SETTINGS = {"max_model_len": 256, "max_num_batched_tokens": 80, "kv_cache_memory_bytes": 64 << 20}
SETTINGS |= {"dtype": "float16", "gpu_memory_utilization": 0.02} if ON_GPU else {"dtype": "float32"}
HEAD_SIZE = {"head_dim": 64, "hidden_size": 256}
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [1, 4, 48]}}
WHOLE_GRAPHS = {"enforce_eager": False, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
slow, gpu = pytest.mark.slow, pytest.mark.gpu


def dense(model, **options):
    return lambda root: (save_dense(made := model(), root), made, options)


def packed(**options):
    def build(root):
        folder = quantized(root, shape=HEAD_SIZE, bits=4)
        return folder, dequantized_model(folder), options | {"quantization": "quantdock"}

    return build


def drafted(draft):
    def build(root):
        (folder, settings), _ = draft(root)
        return folder, dequantized_model(folder), {"speculative_config": settings}

    return build


def qwen2_with_a_huge_key_bias():
    """As in Qwen2.5, it lies in the slowest rotary frequencies."""
    model = tiny_model("qwen2", **HEAD_SIZE, max_position_embeddings=32768, rope_theta=1e6)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.view(-1, 2, 32)[..., -3:] = 150
    return model


def gemma4_with_shared_layers():
    kinds = ["sliding_attention", "full_attention"] * 2
    wide = {layer: {"head_dim": 256} for layer in (1, 3)}
    sizes = {"head_dim": 64, "per_layer_config": wide, "sliding_window": 48}
    return tiny(
        "Gemma4ForCausalLM", num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2, **sizes
    )


def hybrid():
    """Its one attention layer is inflated, or the other layers' noise would hide the cache's."""
    model = tiny("Qwen3NextForCausalLM", head_dim=64)
    layer = model.model.layers[model.config.layer_types.index("full_attention")]
    layer.self_attn.o_proj.weight *= 30
    return model


llama = partial(tiny_model, "llama", **HEAD_SIZE)
CASES = {  # how it is made, its bits, and when it runs
    "packed": (packed(**GRAPHS if ON_GPU else {}), 4, []),
    "a soft cap and a window": (
        dense(
            partial(
                tiny_model, "gemma2", head_dim=256, sliding_window=48, attn_logit_softcapping=2.0
            )
        ),
        3,
        [],
    ),
    "a key bias": (dense(qwen2_with_a_huge_key_bias), 4, [slow]),
    "2 bits": (dense(partial(llama, head_dim=128)), 2, [slow]),
    "sinks": (dense(partial(tiny, "GptOssForCausalLM", head_dim=64, sliding_window=48)), 4, [slow]),
    "a hybrid": (dense(hybrid), 4, [slow]),
    "chunked attention": (
        dense(partial(tiny, "Llama4ForCausalLM", attention_chunk_size=128)),
        4,
        [slow],
    ),
    "shared KV": (dense(gemma4_with_shared_layers), 4, [slow]),
    "a skipped layer": (dense(llama, kv_cache_dtype_skip_layers=["0"]), 4, [gpu]),
    "prompts in CUDA graphs": (dense(llama, **WHOLE_GRAPHS), 4, [gpu]),
    "FP8 weights": (dense(llama, quantization="fp8"), 2, [gpu]),
    "n-grams": (dense(llama, speculative_config=NGRAMS, **WHOLE_GRAPHS), 4, [gpu]),
    "EAGLE": (drafted(drafts.eagle), 4, [gpu]),
    "MTP": (drafted(drafts.mtp), 4, [gpu]),
}


def load(folder, bits=4, **options):
    options = SETTINGS | {"enforce_eager": True, "kv_cache_dtype": f"rotorquant{bits}"} | options
    return engines.load(folder, **options)


def answer(llm, prompt=PROMPT, **options):
    from vllm import SamplingParams

    params = SamplingParams(
        max_tokens=ANSWER, ignore_eos=True, seed=0, logprobs=0, detokenize=False, **options
    )
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]


def scored(folder, bits, options):
    return tokens_and_logprobs(answer(load(folder, bits, **options), prompt_logprobs=0))


def rounding_errors(model, folder, bits, tokens):
    """Each token's exact log-probability, and how far the cache's rounding moves it."""
    exact = prompt_logprobs(model, tokens)
    with LowBitCache(model, load_tokenizer(folder), bits):
        return exact, (prompt_logprobs(model, tokens) - exact).abs()


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """On a GPU an engine takes a minute to start, so they all start at once."""
    chosen = [
        item.callspec.params.get("name")
        for item in request.session.items
        if item.originalname == "test_a_model"
    ]
    started = {}
    with ThreadPoolExecutor(len(CASES) if ON_GPU else 1) as pool:
        for name in chosen:
            build, bits, marks = CASES[name]
            if ON_GPU or gpu not in marks:
                folder, model, options = build(tmp_path_factory.mktemp("cache"))
                env = {} if ON_GPU else EXACT
                started[name] = (
                    pool.submit(engines.run, scored, folder, bits, options, env=env),
                    folder,
                    model,
                )
        yield started


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=case[2]) for name, case in CASES.items()]
)
def test_a_model(runs, name):
    future, folder, model = runs[name]
    tokens, logprobs = future.result().value
    exact, allowed = rounding_errors(model, folder, CASES[name][1], tokens)
    errors = (logprobs - exact).abs()
    print(name, torch.stack([errors.mean(), allowed.mean()]))
    if name == "MTP":  # its recurrent layers' kernels err in float16 with any cache
        plain = engines.score(folder, tokens, **SETTINGS, enforce_eager=True).value
        print("with vLLM's own cache", noise := (plain - exact).abs().mean())
        allowed += noise
    assert errors.mean() < 1.4 * allowed.mean() < 0.7 * exact.std()  # garbage errs by more
    assert 0.08 < errors[-ANSWER:].mean() / allowed[-ANSWER:].mean() < 2  # the cache was read
    assert "without FlashAttention" not in future.result().log
    if name == "packed" and not ON_GPU:
        assert "2 decoder layers fused" in future.result().log


def key_maps(model):
    states = (module.impl.state for module in model.modules() if hasattr(module, "impl"))
    return torch.stack(
        [
            state.matrices[:, 0].float().cpu() * state.offsets[:, -8, None, None].cpu()
            for state in states
        ]
    )


def maps_and_scores(folder, options):
    llm = load(folder, **options)
    return llm.apply_model(key_maps), tokens_and_logprobs(answer(llm, prompt_logprobs=0))


@slow
@pytest.mark.skipif(ON_GPU, reason="needs two cards")
def test_every_start_and_rank_fits_the_same_maps(tmp_path):
    """The one cached head is on both ranks, and each sees half of its queries."""
    save_dense(model := llama(num_key_value_heads=1, max_position_embeddings=4096), tmp_path)
    settings = [
        {"max_model_len": 512},
        {"max_model_len": 1024, "max_num_batched_tokens": 1024, "tensor_parallel_size": 2},
        {"max_model_len": 512, "pipeline_parallel_size": 2},
    ]
    env = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    alone, ranks, stages = (
        engines.run(maps_and_scores, tmp_path, each, env=env).value for each in settings
    )
    for found in *ranks[0], torch.cat(stages[0]):
        assert (found - alone[0][0]).norm() < 2e-3 * found.norm()
    for _, (tokens, logprobs) in ranks, stages:
        exact, allowed = rounding_errors(model, tmp_path, 4, tokens)
        assert (logprobs - exact).abs().mean() < 1.4 * allowed.mean()


def answer_only(output):
    tokens = output.outputs[0].token_ids
    steps = zip(output.outputs[0].logprobs, tokens, strict=True)
    scores = torch.tensor([step[token].logprob for step, token in steps])
    return [*output.prompt_token_ids, *tokens], scores, output.num_cached_tokens


def assert_only_rounded(model, folder, tokens, scores):
    """Lost copies may cost more than the usual rounding, but far less than a wrong row."""
    exact, allowed = (part[-ANSWER:] for part in rounding_errors(model, folder, 4, tokens))
    assert (scores - exact).abs().mean() < 2.5 * allowed.mean()


def crowded(folder):
    from vllm import SamplingParams

    llm = load(folder, block_size=32, num_gpu_blocks_override=11, disable_log_stats=False)
    prompts = [{"prompt_token_ids": PROMPT[:96] + PROMPT[100 + 7 * i :][:30]} for i in range(8)]
    params = SamplingParams(
        max_tokens=ANSWER, ignore_eos=True, seed=0, logprobs=0, detokenize=False
    )
    answers = [answer_only(output) for output in llm.generate(prompts, params, use_tqdm=False)]
    return answers, next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")


@slow
def test_shared_prefixes_and_preemption(tmp_path):
    save_dense(model := llama(), tmp_path)
    answers, preemptions = engines.run(crowded, tmp_path).value
    assert preemptions > 0
    assert max(cached for *_, cached in answers) >= 96
    for tokens, scores, _ in answers:
        assert_only_rounded(model, tmp_path, tokens, scores)


@gpu
def test_another_process_reads_the_pages_through_a_connector(tmp_path):
    save_dense(model := llama(), folder := tmp_path / "model")
    store = {"shared_storage_path": str(tmp_path / "pages")}
    transfer = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": store,
    }

    def serve():
        return answer_only(
            answer(load(folder, kv_transfer_config=transfer, max_num_batched_tokens=256))
        )

    sent, received = engines.run(serve).value, engines.run(serve).value
    assert (sent[2], received[2]) == (0, 192)
    assert_only_rounded(model, folder, *received[:2])


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (partial(tiny, "DeepseekV3ForCausalLM"), {}, "latent attention"),
        (partial(llama, head_dim=320), {}, "head sizes up to 256"),
    ],
)
def test_what_is_refused_before_a_worker_starts(tmp_path, model, options, cause):
    save_dense(model(), tmp_path)
    with pytest.raises(engines.EngineError) as failure:
        engines.run(lambda: load(tmp_path, **options))
    assert cause in failure.value.reason
    assert "Loading" not in failure.value.log

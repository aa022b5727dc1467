"""Every method in real vLLM on a GPU, with torch.compile and CUDA graphs on."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from tests import engines, exl3_files
from tests.conformance.tiny import tiny
from tests.conformance.twins import write_twins
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.vllm_plugin.compare import PROMPTS, rounded_at_load, scores_of
from tests.vllm_plugin.expert_adapters import errors_in_one_batch
from tests.vllm_plugin.folders import MIXED_LAYERS, add_adapter, quantized

pytestmark = [pytest.mark.gpu, pytest.mark.engine]

SHAPE = {"hidden_size": 512, "intermediate_size": 768}
CASES = {  # how the folder is packed, then the engine's options
    "gptq_w4": ({"group_size": 128}, {}),
    "gptq_mixed": ({"per_layer": MIXED_LAYERS, "lm_head": True, "embeddings": True}, {}),
    "awq_bfloat16": ({"target": "awq"}, {"quantization": "awq-ipex", "dtype": "bfloat16"}),
    "marlin": ({"target": "marlin", "group_size": 128}, {}),
    "rotorquant_w3": ({"target": "rotorquant", "bits": 3, "group_size": 128}, {}),
    "rotorquant_at_load": (None, {"quantization": "rotorquant"}),
    "mixtral_gptq_w3": ({"bits": 3, "group_size": 128, "act_order": True}, {}),
    "mixtral_rotorquant": ({"target": "rotorquant", "group_size": 128}, {}),
    "trellis": ({"target": "rotorquant", "group_size": 128, "trellis": True, "lm_head": True}, {}),
    "mixtral_trellis": ({"target": "rotorquant", "group_size": 64, "trellis": True}, {}),
    "lora_on_exl3": ("exl3", {"enable_lora": True, "max_lora_rank": 8}),
    "mixtral_exl3": ("exl3", {}),
    "lora_on_gptq_w2": ({"bits": 2, "group_size": 64}, {"enable_lora": True, "max_lora_rank": 8}),
}


def serve(folder, options, adapter):
    from vllm.lora.request import LoRARequest

    llm = engines.load(
        folder,
        **{"dtype": "float16", **options},
        max_num_batched_tokens=256,
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=64 << 20,
        compilation_config={"mode": 3, "cudagraph_capture_sizes": [1, 4, 64]},
    )
    scores = scores_of(llm, lora_request=adapter and LoRARequest("adapter", 1, str(adapter)))
    return scores, quick_and_stock_steps(llm)


def quick_and_stock_steps(llm):
    """For each, how many batches were kept, and the answers. Later requests take freed slots."""
    from vllm import SamplingParams

    from vllm_plugin import features
    from vllm_plugin.speed import steps

    kinds = {"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}, {"repetition_penalty": 1.3}
    common = {"ignore_eos": True, "logprobs": 0, "detokenize": False}
    params = [
        SamplingParams(max_tokens=10 + 7 * i, seed=i, **kinds[i % 3], **common) for i in range(6)
    ]
    prompts, results = [{"prompt_token_ids": prompt.tolist()} for prompt in PROMPTS * 2], []
    for lost in [], [features.QUICK_STEPS]:
        features.FEATURES.lose(lost, "is being compared")
        llm.reset_prefix_cache()
        with patch.object(steps, "_advance", wraps=steps._advance) as advance:
            answers = [each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False)]
        results.append((advance.call_count, [(a.token_ids, a.cumulative_logprob) for a in answers]))
    return results


def prepare(root, name, device):
    """The arguments of ``serve``, and the model that it should match."""
    packing, options = CASES[name]
    family, root = "mixtral" if "mixtral" in name else "llama", root / name
    model = tiny_model(family, **SHAPE).half()
    folder = save_dense(model, root / "dense")
    if packing is None:
        return (folder, options, None), rounded_at_load(model.float(), device=device)
    if packing == "exl3":
        folder = exl3_files.folder(root, family, widths=(2, 5, 4), **SHAPE | {"vocab_size": 288})
    else:
        folder = quantize_folder(folder, root / name, **packing)
    reference = dequantized_model(folder)
    adapter = add_adapter(reference, root / "adapter") if "lora" in name else None
    return (folder, options, adapter), reference


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An engine takes a minute or more to start, so they all start at once."""
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")
    root, started = tmp_path_factory.mktemp("vllm"), {}
    with ThreadPoolExecutor(len(CASES)) as pool:
        for name in CASES:
            arguments, reference = prepare(root, name, "cuda")
            cache = {"VLLM_CACHE_ROOT": str(root / name / "cache")}
            started[name] = pool.submit(engines.run, serve, *arguments, env=cache), reference
        yield started


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(runs, name):
    future, reference = runs[name]
    result = future.result()
    scores, _ = result.value
    error = scores.error(reference)
    line = next(line for line in result.log.splitlines() if "; kernel " in line)
    print(f"{name}: mean log-probability error {error:.4f}; {line.partition('quantdock: ')[2]}")
    assert error < (0.1 if "bfloat16" in name else 0.05)
    assert scores.packed_bytes > 0
    assert "reference" not in line
    assert re.search(r"torch\.compile .*took", result.log)
    assert "Graph capturing finished" in result.log
    if torch.cuda.get_device_capability() == (9, 0):
        is_plain_mlp = not re.search("mixtral|lora|mixed", name)
        assert not is_plain_mlp or "fused the activations of 2 MLPs" in result.log
        assert "small batches attend in one launch" in result.log
        assert "in one launch is off" not in result.log


@pytest.mark.parametrize("name", CASES)
def test_quick_steps_give_the_same_bits(runs, name):
    _, ((kept, quick), (stock_kept, stock)) = runs[name][0].result().value
    assert kept > 30 and stock_kept == 0
    assert quick == stock


def hybrid_twins(root):
    """Qwen3-Next with heads of its real size, for which vLLM's kernels are written."""
    heads = dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 128)
    inner = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 256)
    model = tiny("Qwen3NextForCausalLM", hidden_size=512, **heads, **inner)
    dense, packed = write_twins(model, root)
    twin = type(model).from_pretrained(dense, dtype=torch.float32, attn_implementation="eager")
    return packed, twin


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_a_packed_hybrid_gives_the_same_tokens_with_quick_steps_on_and_off(tmp_path):
    folder, twin = hybrid_twins(tmp_path)
    # FlashInfer's kernel for the delta rule would first compile for minutes.
    options = {"dtype": "bfloat16", "additional_config": {"gdn_prefill_backend": "triton"}}
    cache = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    result = engines.run(serve, folder, options, None, env=cache)
    scores, ((kept, quick), (stock_kept, stock)) = result.value
    print(f"{kept} quick steps; the same log-probabilities too: {quick == stock}")
    assert "fewer launches is off" not in result.log and kept > 30 and stock_kept == 0
    assert [tokens for tokens, _ in quick] == [tokens for tokens, _ in stock]
    assert scores.packed_bytes > 0 and "Graph capturing finished" in result.log
    print(f"mean log-probability error {(error := scores.error(twin)):.4f}")
    assert error < 0.15


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("GptOssForCausalLM", {"num_experts_per_tok": 4}), ("Gemma3ForCausalLM", {})],
)
def test_small_batches_attend_within_windows_and_with_sinks(tmp_path, architecture, changes):
    shape = {"hidden_size": 512, "head_dim": 64, "sliding_window": 8}
    model = tiny(architecture, **shape, **changes)
    for name, parameter in model.named_parameters():
        parameter += 3 * name.endswith("sinks")  # so that they matter
    dense, packed = write_twins(model, tmp_path)
    twin = type(model).from_pretrained(dense, dtype=torch.float32, attn_implementation="eager")
    cache = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    result = engines.run(serve, packed, {"dtype": "bfloat16"}, None, env=cache)
    print(f"mean log-probability error {(error := result.value[0].error(twin)):.4f}")
    assert error < 0.1
    if torch.cuda.get_device_capability() == (9, 0):
        assert "small batches attend in one launch" in result.log
        assert "in one launch is off" not in result.log


def test_lora_on_experts(tmp_path):
    folder = quantized(tmp_path, "mixtral", SHAPE, per_layer={r"experts\.1\.": {"bits": 8}})
    errors = errors_in_one_batch(
        folder,
        dtype="float16",
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=64 << 20,
        compilation_config={"mode": 0, "cudagraph_capture_sizes": [1, 4, 256]},
    )
    print(f"errors as a share of an adapter's effect: {errors}")
    assert errors.max() < 0.1

"""The processes of the GPU soft-cap test.

python -m tests.vllm_plugin.planning.soft_cap_engine build fa2|fa3
python -m tests.vllm_plugin.planning.soft_cap_engine native|t4 eager|compiled|cached FOLDER OUTPUT
"""

import os
import sys

import torch

from tests.plan.gemmas import TOKENS, logprob_rows


def build(backend):
    """Compile the module that a capped bfloat16 model with sliding windows asks FlashInfer for."""
    from flashinfer.prefill import get_batch_prefill_module

    dtypes = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32)
    get_batch_prefill_module(backend, *dtypes, 256, 256, 0, True, True, False)


def serve(card, mode, folder, output):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0")
    from vllm import LLM, SamplingParams

    from vllm_plugin.planning import host

    if card == "t4":
        host.capability = lambda index: (7, 5)
    llm = LLM(
        folder,
        enforce_eager=mode == "eager",
        max_model_len=128,
        max_num_seqs=2,
        max_logprobs=256,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=128 << 20,
        skip_tokenizer_init=True,
    )
    params = SamplingParams(
        temperature=0,
        max_tokens=24,
        ignore_eos=True,
        prompt_logprobs=256,
        logprobs=256,
        detokenize=False,
    )
    (answer,) = llm.generate({"prompt_token_ids": TOKENS}, params, use_tqdm=False)
    config = llm.llm_engine.vllm_config
    layers = config.compilation_config.static_forward_context.values()
    result = {
        "tokens": [*TOKENS, *answer.outputs[0].token_ids],
        "logprobs": logprob_rows([*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs]),
        "dtype": str(config.model_config.dtype),
        "attention": sorted({layer.attn_backend.get_name() for layer in layers}),
    }
    torch.save(result, output)


if __name__ == "__main__":
    if sys.argv[1] == "build":
        build(sys.argv[2])
    else:
        serve(*sys.argv[1:])
    os._exit(0)  # an engine's threads can hold up a normal exit

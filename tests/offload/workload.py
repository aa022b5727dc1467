"""A server's day in small: shared prefixes, too little KV cache, a long prompt, then a reload."""

from dataclasses import dataclass

import torch

from quantdock.offload.cache import FEWEST_STREAMED
from tests import engines

SHAPE = {"num_hidden_layers": 4, "num_local_experts": 8, "max_position_embeddings": 4096}
LONGEST = FEWEST_STREAMED + 64
OPTIONS = {
    "quantization": "quantdock",
    "max_model_len": LONGEST,
    "max_num_batched_tokens": LONGEST,
    "max_num_seqs": 4,
    "enable_prefix_caching": True,
    "disable_log_stats": False,
    "block_size": 32,
    "num_gpu_blocks_override": LONGEST // 32 + 2,
}
NGRAMS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


@dataclass
class Day:
    answers: list  # of each request, its tokens and their log-probabilities
    totals: dict  # vLLM's counters, by name
    readings: list  # of each rank, ours


def answers(llm):
    from vllm import SamplingParams

    generator = torch.Generator().manual_seed(0)
    draw = lambda count: torch.randint(3, 12, (count,), generator=generator).tolist()  # noqa: E731
    shared, found = draw(64), []
    crowd = [shared + draw(count) for count in (490, 470, 480, 500)]
    for prompts, new in ([draw(5)], 12), ([draw(FEWEST_STREAMED + 9)], 4), (crowd, 70):
        params = SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, logprobs=0, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        for (output,) in (each.outputs for each in llm.generate(requests, params, use_tqdm=False)):
            steps = zip(output.logprobs, output.token_ids, strict=True)
            found.append([(token, step[token].logprob) for step, token in steps])
    return found


def day(folder, options, reloaded=None):
    llm = engines.load(folder, **OPTIONS | options)
    found = answers(llm)
    if reloaded:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(reloaded)})
        llm.reset_prefix_cache()
        found += answers(llm)
    totals = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    ranks = llm.collective_rpc("quantdock_readings", args=([],))
    return Day(found, totals, [{name: value for name, _, value, _ in rank} for rank in ranks])


def assert_same_day(cached, resident):
    assert cached.answers == resident.answers
    assert cached.totals["vllm:num_preemptions"] and cached.totals["vllm:prefix_cache_hits"]
    for rank in cached.readings:
        assert rank["expert_cache_hits_total"] and rank["expert_cache_misses_total"] > 100
    assert "expert_cache_hits_total" not in resident.readings[0]

"""Requests whose answers speculation must not change."""

from unittest.mock import patch

import torch

from tests import engines
from tests.models import dequantized_model

SHARED = torch.randint(3, 40, (129,), generator=torch.Generator().manual_seed(0)).tolist()
# The third finds all of its tokens but one in the prefix cache, and the last meets the limit.
PROMPTS = [SHARED, SHARED[:5], SHARED, SHARED[40:70], [7], SHARED[::-1] + SHARED[:40]]
LIMITS = {"max_model_len": 192, "max_num_seqs": 2, "max_num_batched_tokens": 48}
GREEDY = [{"temperature": 0}] * len(PROMPTS)
SAMPLED = [
    {"temperature": 0.5},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    {"temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.2},
    {"temperature": 0.3, "min_p": 0.1, "logit_bias": {9: 3.0}},
    {"temperature": 0.6, "min_tokens": 9, "stop_token_ids": list(range(3, 20))},
    {"temperature": 1},
]


def load(folder, draft, **options):
    options = {"dtype": "float32", **LIMITS, **options}
    return engines.load(folder, speculative_config=draft, disable_log_stats=False, **options)


def answers(llm, settings, tokens=40, **common):
    from vllm import SamplingParams

    common = {"max_tokens": tokens, "ignore_eos": True, "detokenize": False, **common}
    params = [SamplingParams(seed=i, **common, **own) for i, own in enumerate(settings)]
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS[: len(params)]]
    return [each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False)]


def counters(llm):
    return {each.name: getattr(each, "value", None) for each in llm.get_metrics()}


def drafted_and_accepted(llm):
    counts, kinds = counters(llm), ("draft", "accepted")
    return [counts.get(f"vllm:spec_decode_num_{kind}_tokens", 0) for kind in kinds]


def quick_and_stock_steps(llm, count=None, **options):
    """For each, how many steps were kept and how many replayed, and then the tokens."""
    from vllm_plugin import features
    from vllm_plugin.speed import steps, verification

    results = []
    for lost in [], [features.QUICK_STEPS]:
        assert features.has(features.QUICK_STEPS) and features.has(features.REPLAYED_VERIFICATION)
        features.FEATURES.lose(lost, "is being compared")
        llm.reset_prefix_cache()
        with (
            patch.object(steps, "_advance", wraps=steps._advance) as advance,
            patch.object(verification, "_replay", wraps=verification._replay) as replay,
        ):
            found = [answers(llm, each[:count], **options) for each in (GREEDY, SAMPLED)]
        tokens = [[list(answer.token_ids) for answer in each] for each in found]
        results.append((advance.call_count, replay.call_count, tokens))
    return results


def shortlists(llm):
    def count(worker):
        drafter = getattr(worker.model_runner, "drafter", None) or worker.model_runner
        return len(getattr(getattr(drafter, "speculator", None), "quantdock_shortlists", ()))

    return llm.collective_rpc(count)[0]


@torch.no_grad()
def gaps_to_the_best(folder, found):
    """By how much each token of the answers falls short of the likeliest, in Transformers."""
    reference, gaps = dequantized_model(folder), []
    for prompt, answer in zip(PROMPTS, found, strict=False):
        logits = reference(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
        gaps.append(logits.amax(1) - logits[range(len(answer)), answer])
    return torch.cat(gaps)

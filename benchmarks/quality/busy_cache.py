"""Whether a busy server's answers suffer more from a low-bit KV cache than those given alone.

    python -m benchmarks.quality.busy_cache MODEL --prose eval.txt [--requests 1000]

Requests share prefixes, some are dropped midway, n-grams are drafted, and the cache is so small
that requests are preempted and copies are lost. Each answer's log-probabilities are compared with
those of exact attention, which is what a prompt gets when it is read in one chunk.
"""

import argparse
import os
import random
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.bench.server import ENVIRONMENT

LONGEST, ALONE = 768, 100
ALLOWED = 4  # times the worst answer alone: without its copies, a query errs up to three times more

Answer = tuple[list[int], list[int], Tensor]  # the prompt, the tokens and their log-probabilities


def prompts_from(ids: list[int], count: int) -> list[list[int]]:
    draw = random.Random(0)

    def passage(shortest: int, longest: int) -> list[int]:
        return ids[draw.randrange(len(ids) - longest) :][: draw.randint(shortest, longest)]

    prefixes = [[], *(passage(40, 300) for _ in range(6))]
    return [draw.choice(prefixes) + passage(70, 300) for _ in range(count)]


def serve(llm: Any, prompts: list[list[int]], clients: int, dropped: float) -> list[Answer]:
    from vllm import SamplingParams

    engine, draw, waiting = llm.llm_engine, random.Random(1), list(enumerate(prompts))
    running: dict[str, int] = {}  # with the steps until it is dropped
    answers = []
    while waiting or running:
        while waiting and len(running) < clients:
            number, prompt = waiting.pop()
            heat, length = draw.choice([0, 0.8]), draw.randint(32, 96)
            params = SamplingParams(
                temperature=heat, max_tokens=length, logprobs=0, ignore_eos=True
            )
            engine.add_request(name := f"{clients}-{number}", {"prompt_token_ids": prompt}, params)
            running[name] = draw.randint(1, 30) if draw.random() < dropped else -1
        for output in engine.step():
            if output.finished and running.pop(output.request_id, None) is not None:
                tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
                scores = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
                answers.append((output.prompt_token_ids, tokens, torch.tensor(scores)))
        running = {name: steps - 1 for name, steps in running.items()}
        for name in [name for name, steps in running.items() if steps == 0]:
            engine.abort_request([name])
            del running[name]
    return answers


def errors(llm: Any, answers: list[Answer]) -> Tensor:
    from vllm import SamplingParams

    found, params = [], SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    for prompt, tokens, scores in answers:
        [output] = llm.generate({"prompt_token_ids": prompt + tokens}, params, use_tqdm=False)
        steps = zip(output.prompt_logprobs[len(prompt) :], tokens, strict=True)
        found.append(
            (torch.tensor([step[token].logprob for step, token in steps]) - scores).abs().mean()
        )
    return torch.stack(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--kv-cache-dtype", default="rotorquant4")
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    llm = LLM(
        args.model,
        dtype="float16",
        kv_cache_dtype=args.kv_cache_dtype,
        max_model_len=LONGEST,
        max_num_seqs=64,
        max_num_batched_tokens=1024,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=80 << 20,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2},
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        disable_log_stats=False,
    )
    prompts = prompts_from(llm.get_tokenizer().encode(args.prose.read_text("utf-8")), args.requests)
    busy = serve(llm, prompts, 64, dropped=1 / 6)
    counts = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    for name in (
        "num_preemptions",
        "prefix_cache_hits",
        "spec_decode_num_draft_tokens",
        "spec_decode_num_accepted_tokens",
    ):
        print(f"{name}: {counts[f'vllm:{name}']:,.0f}")
    alone = serve(llm, prompts[:ALONE], 1, dropped=0)
    # What it would look like if an answer had read another request's last 32 tokens.
    mixed_up = [(a[0][:-32] + b[0][-32:], *a[1:]) for a, b in pairwise(alone)]
    results = {
        "alone": errors(llm, alone),
        "busy": errors(llm, busy),
        "mixed up": errors(llm, mixed_up),
    }
    for name, found in results.items():
        spread = " / ".join(f"{value:.3f}" for value in (found.min(), found.median(), found.max()))
        print(
            f"{name}: {len(found)} answers, least / median / worst mean error {spread}", flush=True
        )
    return int(not results["busy"].max() <= ALLOWED * results["alone"].max())


if __name__ == "__main__":
    raise SystemExit(main())

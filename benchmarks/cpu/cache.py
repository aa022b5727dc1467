"""Decoding far into a context on the CPU, in real vLLM, with each KV cache.

    python -m benchmarks.cpu.cache [MODEL] [--context 4096] [--users 1 4]

The weights are rounded to 4 bits as they load. The engines take turns, and a figure is the median.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from quantdock.bench.server import ENVIRONMENT

CACHES = "bfloat16", "rotorquant4", "rotorquant3", "rotorquant2"
TOKENS, ROUNDS = 24, 5

_llm: Any = None


def start(model: str, cache: str, context: int) -> None:
    global _llm
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    options = {"quantization": "rotorquant", "max_model_len": context + 2 * TOKENS}
    _llm = LLM(model, dtype="bfloat16", kv_cache_dtype=cache, **options)


def seconds(users: int, context: int, tokens: int) -> float:
    """Each user has a text of their own, which stays in the prefix cache."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(100 + i, 101 + i + context))} for i in range(users)]
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    begin = time.perf_counter()
    _llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - begin


def tokens_a_second(users: int, context: int) -> float:
    return users * TOKENS / (seconds(users, context, TOKENS + 1) - seconds(users, context, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--users", nargs="+", type=int, default=[1, 4])
    args = parser.parse_args()
    engines = {
        cache: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for cache in CACHES
    }
    rows = {}
    for cache, engine in engines.items():
        engine.submit(start, args.model, cache, args.context).result()
        prompt = engine.submit(seconds, 1, args.context, 1).result()
        engine.submit(seconds, max(args.users), args.context, 1).result()
        rows[cache] = [args.context / prompt]
    for users in args.users:
        rounds = [
            [
                engine.submit(tokens_a_second, users, args.context).result()
                for engine in engines.values()
            ]
            for _ in range(ROUNDS)
        ]
        for row, figures in zip(rows.values(), zip(*rounds, strict=True), strict=True):
            row.append(statistics.median(figures))
    print(f"{'tokens/s':12}", *(f"{title:>16}" for title in ("the prompt", *args.users)))
    for cache, row in rows.items():
        pairs = zip(row, rows[CACHES[0]], strict=True)
        print(
            f"{cache:12}", *(f"{own:10.1f} {own / plain:4.2f}x" for own, plain in pairs), flush=True
        )
    for child in multiprocessing.active_children():  # an engine is slow to shut down
        child.kill()


if __name__ == "__main__":
    main()

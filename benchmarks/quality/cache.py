"""What each KV cache costs in real vLLM: KL divergence from a 16-bit cache, and a hidden passkey.

    python -m benchmarks.quality.cache MODEL --prose eval.txt [--caches fp8 rotorquant4 ...]

Prompts go in chunks so short that each token reads the cache as it would in decoding. The code is
from Python's library, and the chats are the model's own answers.
"""

import argparse
import configparser
import inspect
import multiprocessing
import os
import random
import shutil
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.bench.server import ENVIRONMENT

WINDOW, CHUNK, PASSKEY_TOKENS = 1024, 64, 7000
QUESTIONS = [
    "Explain how vaccines work.",
    "Plan a three-day trip to Rome.",
    "Write a letter that asks a landlord to repair a roof.",
    "What caused the First World War?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell me a story about a lighthouse keeper.",
    "How should I prepare for a job interview?",
    "Compare electric cars with petrol cars.",
]
FOLLOW_UPS = ["Go into more detail.", "What else should I know?", "Give an example.", "Sum it up."]

_llm: Any = None


def start(model: str, cache: str) -> None:
    global _llm
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    _llm = LLM(
        model,
        dtype="float16",
        kv_cache_dtype=cache,
        attention_backend="TRITON_ATTN" if cache == "fp8" else None,  # takes any head size
        enforce_eager=True,
        enable_prefix_caching=False,
        long_prefill_token_threshold=CHUNK,
        max_model_len=PASSKEY_TOKENS + 512,
        max_num_seqs=32,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=3 << 30,
    )


def _greedy(tokens: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens)


def texts(prose: str, count: int) -> dict[str, list[list[int]]]:
    from vllm import SamplingParams

    tokenizer, code = (
        _llm.get_tokenizer(),
        "".join(map(inspect.getsource, (configparser, shutil, zipfile))),
    )
    found = {}
    for kind, text in ("prose", prose), ("code", code):
        ids = tokenizer.encode(text)
        found[kind] = [ids[i * len(ids) // count :][:WINDOW] for i in range(count)]
    chats: list[list[dict[str, str]]] = [[] for _ in QUESTIONS]
    for asked in QUESTIONS, *([each] * len(QUESTIONS) for each in FOLLOW_UPS):
        chats = [
            [*chat, {"role": "user", "content": text}]
            for chat, text in zip(chats, asked, strict=True)
        ]
        answers = _llm.chat(
            chats, SamplingParams(max_tokens=200, seed=0, top_p=0.9), use_tqdm=False
        )
        for chat, answer in zip(chats, answers, strict=True):
            chat.append({"role": "assistant", "content": answer.outputs[0].text})
    rendered = (tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats)
    return found | {"chat": [tokenizer.encode(text)[:WINDOW] for text in rendered]}


def hidden_states(windows: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Every token's last hidden state, and the head."""
    [model], chunks = _llm.apply_model(lambda model: model), []
    # vLLM gives a lone request its whole budget, whatever the threshold.
    _llm.llm_engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = CHUNK
    with model.register_forward_hook(lambda _, inputs, output: chunks.append(output.cpu())):
        for window in windows:
            _llm.generate({"prompt_token_ids": window}, _greedy(1), use_tqdm=False)
    assert max(map(len, chunks)) == CHUNK
    return torch.cat(chunks), model.lm_head.weight.data.cpu()


def passkeys(prose: str, count: int) -> int:
    tokenizer, draw = _llm.get_tokenizer(), random.Random(0)
    filler, keys, prompts = tokenizer.encode(prose), [], []
    for trial in range(count):
        keys.append(key := str(draw.randrange(10000, 100000)))
        text = filler[draw.randrange(len(filler) - PASSKEY_TOKENS) :][:PASSKEY_TOKENS]
        depth = PASSKEY_TOKENS * trial // count
        text[depth:depth] = tokenizer.encode(
            f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n"
        )
        prompts.append(
            {"prompt_token_ids": text + tokenizer.encode("\nWhat is the pass key? The pass key is")}
        )
    answers = _llm.generate(prompts, _greedy(8), use_tqdm=False)
    return sum(key in answer.outputs[0].text for key, answer in zip(keys, answers, strict=True))


def divergence(true: Tensor, hidden: Tensor, head: Tensor) -> float:
    total, head = 0.0, head.cuda().float()
    for pair in zip(true.split(WINDOW), hidden.split(WINDOW), strict=True):
        expected, found = ((rows.cuda().float() @ head.T).log_softmax(-1) for rows in pair)
        total += float((expected.exp() * (expected - found)).sum())
    return total / len(true)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument(
        "--caches", nargs="+", default=["fp8", "rotorquant4", "rotorquant3", "rotorquant2"]
    )
    parser.add_argument("--windows", type=int, default=8, help="of prose, and of code")
    parser.add_argument("--passkeys", type=int, default=40)
    args = parser.parse_args()
    prose, spawn = args.prose.read_text("utf-8"), multiprocessing.get_context("spawn")
    engines = {cache: ProcessPoolExecutor(1, spawn) for cache in ("auto", *args.caches)}
    started = [engine.submit(start, args.model, cache) for cache, engine in engines.items()]
    started[0].result()
    kinds = engines["auto"].submit(texts, prose, args.windows)
    keys = {
        cache: engine.submit(passkeys, prose, args.passkeys) for cache, engine in engines.items()
    }
    states = {
        cache: [engine.submit(hidden_states, windows) for windows in kinds.result().values()]
        for cache, engine in engines.items()
    }
    rows = [" ".join(f"{name:>12}" for name in ("", *kinds.result(), f"of {args.passkeys} keys"))]
    for cache, start_up in zip(engines, started, strict=True):
        start_up.result()
        pairs = zip(states["auto"], states[cache], strict=True)
        figures = (f"{divergence(true.result()[0], *own.result()):12.4f}" for true, own in pairs)
        rows.append(f"{cache:>12} {' '.join(figures)} {keys[cache].result():12}")
    print(args.model, *rows, sep="\n", flush=True)
    for child in multiprocessing.active_children():  # an engine is slow to shut down
        child.kill()


if __name__ == "__main__":
    main()

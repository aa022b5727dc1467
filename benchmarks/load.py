"""Send mixed requests, some cancelled, to real ``vllm serve`` on loopback, and watch its memory.

python -m benchmarks.load [MODEL] [--requests 1000] [--clients 32]
"""

import argparse
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from quantdock.bench.server import VLLM, Server, running

KINDS = ("completion", "chat", "stream", "cancelled", "shared prefix", "two samples")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 10
WARM_UP_ROUNDS = 3  # allocators and caches fill during these
ALLOWED_GROWTH = 0.02


def send(server: Server, seed: int) -> str:
    """One request, checked. Returns its kind."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    text = "".join(draw.choices("abcdefgh ", k=draw.randint(1, 60)))
    length = draw.randint(1, 24)
    body = {"max_tokens": length, "ignore_eos": True, "temperature": draw.choice([0, 0.8])}
    if kind == "cancelled":
        body |= {"max_tokens": 150, "stream": True}
        with server.open("/v1/completions", prompt=text, **body) as response:
            response.readline()
        return kind
    if kind == "stream":
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with server.open("/v1/completions", prompt=text, **body) as response:
            *_, last, done = (line[6:].strip() for line in response if line.startswith(b"data: "))
        answer = json.loads(last) if done == b"[DONE]" else {}
    elif kind == "chat":
        messages = [{"role": "user", "content": text}]
        answer = server.post("/v1/chat/completions", messages=messages, top_p=0.9, **body)
    elif kind == "two samples":
        body |= {"n": 2, "temperature": 1, "logprobs": 2}
        answer, length = server.post("/v1/completions", prompt=text, **body), 2 * length
    else:
        prefix = "a shared prefix " * 9 if kind == "shared prefix" else ""
        answer = server.post("/v1/completions", prompt=prefix + text, **body)
    if (produced := answer["usage"]["completion_tokens"]) != length:
        raise RuntimeError(f"{kind}: {produced} tokens, not {length}")
    return kind


def send_all(server: Server, seeds: range, clients: int) -> Counter[str]:
    """How many requests of each kind were served, and how many failed with each error."""
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(send, server, seed) for seed in seeds]
    return Counter(f"FAILED {f.exception()!r}" if f.exception() else f.result() for f in futures)


def metric(server: Server, name: str) -> float:
    with server.open("/metrics") as response:
        lines = response.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def drains(server: Server, seconds: float = 60) -> bool:
    """Whether every request leaves the engine and gives its cache blocks back."""
    deadline = time.monotonic() + seconds
    while metric(server, "num_requests_running") or metric(server, "kv_cache_usage_perc"):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def resident_mib(server: Server) -> float:
    root = psutil.Process(server.pid)
    return sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]) / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: SmolLM2-135M, quantized as it loads")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    options = parser.parse_args()
    flags = "--max-model-len", "256", "--max-num-batched-tokens", "128"
    outcomes: Counter[str] = Counter()
    memory, drained = [], True
    model = options.model or DEFAULT_MODEL
    at_load = [] if options.model else ["--quantization", "rotorquant"]
    with running([*VLLM, "serve", model, *flags, *at_load], model) as server:
        for i in range(ROUNDS):
            seeds = range(i * options.requests // ROUNDS, (i + 1) * options.requests // ROUNDS)
            outcomes += send_all(server, seeds, options.clients)
            drained &= drains(server)
            memory.append(resident_mib(server))
    growth = memory[-1] / memory[WARM_UP_ROUNDS - 1] - 1
    failures = sum(count for outcome, count in outcomes.items() if outcome not in KINDS)
    print(*(f"{count:5} {outcome}" for outcome, count in outcomes.items()), sep="\n")
    print("resident MiB after each round:", *(f"{each:.1f}" for each in memory))
    print(f"{failures} failures; memory {growth:+.2%} after warm-up; engine drained: {drained}")
    return int(failures > 0 or growth > ALLOWED_GROWTH or not drained)


if __name__ == "__main__":
    raise SystemExit(main())

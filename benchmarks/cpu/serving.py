"""Tokens a second from real servers on this CPU: ours, the float32 original, and llama.cpp.

python -m benchmarks.cpu.serving --quantized DIR --dense MODEL --gguf FILE

Any of the three will do, and both vLLM and llama.cpp serve the GGUF file. Each server runs alone,
on the threads that it chooses. A stream is a streamed greedy completion of a new 32-token prompt,
and its time includes that prompt.
"""

import argparse
import json
import random
import re
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quantdock.bench.server import VLLM, Server, running

STREAMS = (1, 8)
PROMPT = 32
CONTEXT = 2048

draw = random.Random(0)


def complete(server: Server, prompt_length: int, length: int) -> None:
    prompt = draw.choices(range(1000, 20000), k=prompt_length)
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with server.open("/v1/completions", **body) as response:
        *_, last = (line[6:] for line in response if line.startswith(b"data: {"))
    if (produced := json.loads(last)["usage"]["completion_tokens"]) != length:
        raise RuntimeError(f"asked for {length} tokens and got {produced}")


def seconds_for(server: Server, streams: int, prompt_length: int, length: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda _: complete(server, prompt_length, length), range(streams)))
    return time.perf_counter() - start


def rates(server: Server, repeats: int, completion: int, long_prompt: int) -> Iterator[float]:
    """Tokens a second for each number of streams, and for a long prompt."""
    complete(server, PROMPT, 8)
    loads = [(streams * completion, streams, PROMPT, completion) for streams in STREAMS]
    for tokens, *load in [*loads, (long_prompt, 1, long_prompt, 1)]:
        yield tokens / statistics.median(seconds_for(server, *load) for _ in range(repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantized", help="a folder from `quantdock quantize`")
    parser.add_argument("--dense", help="the model that it was made from")
    parser.add_argument("--gguf", help="a file for both vLLM and llama.cpp")
    parser.add_argument("--llama-server", nargs="+", default=["llama-server"], help="its builds")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--completion", type=int, default=128, help="tokens of a stream")
    parser.add_argument("--long-prompt", type=int, default=1024, help="tokens")
    arguments = parser.parse_args()

    vllm = [*VLLM, "serve", "--max-model-len", CONTEXT]
    llama = ["--parallel", max(STREAMS), "--ctx-size", max(STREAMS) * CONTEXT, "--model"]
    servers = [
        ("vLLM, quantized", vllm, arguments.quantized, ["--quantization", "omniquant"]),
        ("vLLM, float32", vllm, arguments.dense, ["--dtype", "float32"]),
        ("vLLM, GGUF", vllm, arguments.gguf, []),
        *((Path(each).name, [each, *llama], arguments.gguf, []) for each in arguments.llama_server),
    ]
    sizes = arguments.repeats, arguments.completion, arguments.long_prompt
    titles = ["start, s", *(f"{streams} at once" for streams in STREAMS), "prompt"]
    print(f"{'tokens/s':20}", *(f"{title:>10}" for title in titles))
    found = {}
    for name, command, model, flags in servers:
        if model is None:
            continue
        start = time.perf_counter()
        with running([*command, model, *flags], model) as server:
            figures = found[name] = [time.perf_counter() - start, *rates(server, *sizes)]
            threads = re.search(r"\d+ threads|n_threads = \d+", server.log)
        cells = (f"{figure:10.1f}" for figure in figures)
        print(f"{name:20}", *cells, threads and threads[0], flush=True)
    for name in (Path(each).name for each in arguments.llama_server if arguments.gguf):
        pairs = zip(found["vLLM, GGUF"][1:], found[name][1:], strict=True)
        print(f"{'vLLM, GGUF / ' + name:31}", *(f"{ours / theirs:10.2f}" for ours, theirs in pairs))


if __name__ == "__main__":
    main()

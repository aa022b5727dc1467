"""Tokens a second from real servers on this CPU: 4-bit, the float32 original, and llama.cpp.

python -m benchmarks.cpu_serving --quantized DIR --dense MODEL --gguf FILE

Each server runs alone. A stream is a streamed greedy completion of a new 32-token prompt, and its
time includes that prompt.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from tests import engines

STREAMS = (1, 8)
PROMPT, LONG_PROMPT, COMPLETION = 32, 1024, 128
CONTEXT = 2048

draw = random.Random(0)


def complete(server: engines.Server, prompt_length: int, length: int) -> None:
    prompt = draw.choices(range(1000, 20000), k=prompt_length)
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with server.open("/v1/completions", **body) as response:
        *_, last = (line[6:] for line in response if line.startswith(b"data: {"))
    if (produced := json.loads(last)["usage"]["completion_tokens"]) != length:
        raise RuntimeError(f"asked for {length} tokens and got {produced}")


def seconds_for(server: engines.Server, streams: int, prompt_length: int, length: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda _: complete(server, prompt_length, length), range(streams)))
    return time.perf_counter() - start


def measure(starting: AbstractContextManager[engines.Server], repeats: int) -> list[float]:
    """Seconds to start, then tokens a second for each number of streams and for a long prompt."""
    start = time.perf_counter()
    with starting as server:
        figures = [time.perf_counter() - start]
        complete(server, PROMPT, 8)
        loads = [(streams * COMPLETION, streams, PROMPT, COMPLETION) for streams in STREAMS]
        for tokens, *load in [*loads, (LONG_PROMPT, 1, LONG_PROMPT, 1)]:
            times = [seconds_for(server, *load) for _ in range(repeats)]
            figures.append(tokens / statistics.median(times))
    return figures


@contextlib.contextmanager
def llama_server(program: str, gguf: Path, threads: int) -> Iterator[engines.Server]:
    port, slots = engines.free_port(), max(STREAMS)
    flags = {"--model": gguf, "--host": "127.0.0.1", "--port": port, "--threads": threads}
    flags |= {"--parallel": slots, "--ctx-size": slots * CONTEXT}
    command = [program, *(str(word) for pair in flags.items() for word in pair)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        server = engines.Server(f"http://127.0.0.1:{port}", gguf.name, process.pid, Path(log.name))
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), server.open("/health"):
                    break
                time.sleep(0.1)
            else:
                raise SystemExit(f"llama-server stopped:\n{server.log}")
            yield server
        finally:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantized", help="a folder from `quantdock quantize`")
    parser.add_argument("--dense", help="the model that it was made from")
    parser.add_argument("--gguf", type=Path, help="the same model for llama.cpp")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    def vllm(model: str, *flags: str) -> AbstractContextManager[engines.Server]:
        env = {"OMP_NUM_THREADS": str(arguments.threads)}
        return engines.serve(model, "--max-model-len", CONTEXT, *flags, env=env, fresh=True)

    servers = {}
    if arguments.quantized:
        servers["vLLM, quantized"] = vllm(arguments.quantized, "--quantization", "omniquant")
    if arguments.dense:
        servers["vLLM, float32"] = vllm(arguments.dense, "--dtype", "float32")
    if arguments.gguf:
        servers["llama.cpp"] = llama_server(
            arguments.llama_server, arguments.gguf, arguments.threads
        )
    titles = ["start, s", *(f"{streams} at once" for streams in STREAMS), "prompt"]
    print(f"{'tokens/s':16}", *(f"{title:>10}" for title in titles))
    for name, starting in servers.items():
        figures = measure(starting, arguments.repeats)
        print(f"{name:16}", *(f"{figure:10.1f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()

"""Tokens a second from real servers on this CPU, with and without speculation.

python -m benchmarks.cpu.speculation MODEL [--draft SMALLER_MODEL]

A chat model copies a text from its prompt, and then writes freely, greedily and for one user. The
servers take turns. Time runs from the first token to the last, which leaves the prompt out.
"""

import argparse
import contextlib
import json
import statistics
import time

from quantdock.bench.server import VLLM, Server, running

TEXT = (
    "The harbour at Varn was dug in 1871, after a storm had closed the old one with sand. For "
    "forty years it shipped timber and salted fish to the cities of the south, and brought back "
    "coal, cloth and window glass. When the railway reached the coast, most of that trade went "
    "inland, and the warehouses along the eastern quay stood empty. The town bought them in 1964 "
    "and turned the largest into a school for boat builders. Today about ninety students work "
    "there each winter. They repair wooden ferries, sew sails by hand, and launch one new boat "
    "every May, which the youngest of them is allowed to name."
)
TASKS = {
    "copying": f"Repeat the following text exactly, word for word.\n\n{TEXT}",
    "writing": "Write a long story about a lighthouse keeper who finds a map.",
}
TOKENS = 128


def answer(server: Server, task: str) -> tuple[float, str]:
    """Tokens a second, and the text."""
    body = {"messages": [{"role": "user", "content": task}], "max_tokens": TOKENS, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with server.open("/v1/chat/completions", **body) as response:
        lines = (line[6:] for line in response if line.startswith(b"data: {"))
        times, chunks = zip(*((time.perf_counter(), json.loads(x)) for x in lines), strict=True)
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks[:-1])
    return (chunks[-1]["usage"]["completion_tokens"] - 1) / (times[-1] - times[0]), text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    kinds = {
        "none": None,
        "ngram": {"num_speculative_tokens": 7, "prompt_lookup_min": 3, "prompt_lookup_max": 5},
    }
    if arguments.draft:
        kinds["draft_model"] = {"num_speculative_tokens": 3, "model": arguments.draft}
    with contextlib.ExitStack() as stack:
        servers = {}
        for kind, settings in kinds.items():
            command = [*VLLM, "serve", arguments.model, "--max-model-len", 1024, *flags]
            if settings:
                command += ["--speculative-config", json.dumps({"method": kind} | settings)]
            servers[kind] = stack.enter_context(running(command, arguments.model))
        print(f"{'':22} tokens/s speed-up  the same text")
        for name, task in TASKS.items():
            _, *turns = [
                {kind: answer(server, task) for kind, server in servers.items()}
                for _ in range(1 + arguments.rounds)
            ]
            for kind in kinds:
                rate = statistics.median(turn[kind][0] for turn in turns)
                ratio = statistics.median(turn[kind][0] / turn["none"][0] for turn in turns)
                same = turns[0][kind][1] == turns[0]["none"][1]
                print(f"{name:9} {kind:12} {rate:8.1f} {ratio:8.2f}  {same}", flush=True)


if __name__ == "__main__":
    main()

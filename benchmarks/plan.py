"""What `quantdock plan` promises, beside what real servers take. They start side by side.

    python -m benchmarks.plan FOLDER,USERS,CONTEXT,BITS,CACHE_BITS ...

A folder needs only a config: the command is the plan's, with random weights and routing. Every
user fills the whole context at once. On a GPU, memory is what the card gets back when the server
ends; on a CPU, it is the processes' proportional set size.
"""

import argparse
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks.load import metric
from quantdock.bench.server import Server
from quantdock.bench.serving import server_flags, serving
from quantdock.fit.machine import Load, describe
from quantdock.fit.source import open_source
from quantdock.fit.ways import Rounding, Way, fitting_ways

ANSWER, START = 272, 16  # tokens. A step's time is taken from those between


def complete(server: Server, load: Load, tokens: int) -> float:
    prompts = np.random.default_rng(0).integers(5, 250, (load.users, load.context - ANSWER))
    body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    server.post("/v1/completions", prompt=prompts.tolist(), **body)
    return time.perf_counter() - start


def rate(server: Server, load: Load) -> float:
    """Tokens a second for each user. The first call fills the prefix cache."""
    _, short, long = (complete(server, load, tokens) for tokens in (START, START, ANSWER))
    return (ANSWER - START) / (long - short)


def most_at_once(server: Server, load: Load) -> float:
    with ThreadPoolExecutor(1) as pool:
        answer, most = pool.submit(complete, server, load, ANSWER), 0.0
        while not answer.done():
            most = max(most, metric(server, "num_requests_running"))
            time.sleep(0.02)
        answer.result()
    return most


def stop(server: Server, on_gpu: bool) -> int:
    """Gives the bytes that it held."""

    def used() -> int:
        query = "nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"
        return sum(map(int, subprocess.check_output(query).split())) << 20

    root = psutil.Process(server.pid)
    processes = [*root.children(recursive=True), root]
    held = used() if on_gpu else sum(each.memory_full_info().pss for each in processes)
    for process in processes:
        process.kill()
    time.sleep(1.5)
    return held - used() if on_gpu else held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--memory", type=float, help="bytes to plan for, in place of all here")
    parser.add_argument("--flags", default="", help="more for vllm serve")
    parser.add_argument("--gate", type=Path, help="once all have started, wait for this file")
    args = parser.parse_args()
    machine, stack = describe(), ExitStack()
    machine = replace(machine, memory=args.memory or machine.memory)
    print(machine, flush=True)

    def start(case: str) -> tuple[Way, Server]:
        folder, *numbers = case.split(",")
        source, (users, context, bits, cache_bits) = open_source(folder), map(int, numbers)
        ways = fitting_ways(source, machine, Load(users, context))
        wanted = Rounding(bits), cache_bits
        way = next(w for w in ways if (w.rounding, w.parts.setup.cache_bits) == wanted)
        flags = [*server_flags(source, way), "--skip-tokenizer-init"]
        server = stack.enter_context(serving(folder, flags + args.flags.split()))
        most = most_at_once(server, way.parts.load)
        preempted = metric(server, "num_preemptions_total")
        print(f"{case}: {most:.0f} users at once, {preempted:.0f} preemptions", flush=True)
        return way, server

    with stack, ThreadPoolExecutor(len(args.cases)) as pool:
        starting = {case: pool.submit(start, case) for case in args.cases}
        for case, future in starting.items():
            if future.exception():
                print(f"{case}: {future.exception()!r}")
        print("ready", flush=True)
        while args.gate and not args.gate.exists():
            time.sleep(0.2)
        for case, future in starting.items():
            if future.exception():
                continue
            way, server = future.result()
            full = way.parts.load
            for load in full, Load(max(1, full.users // 4), full.context), Load(1, 512):
                estimated, measured = way.rate_under(load), rate(server, load)
                print(
                    f"{case}, {load.users} x {load.context}: {estimated:.0f} tokens/s estimated, "
                    f"{measured:.0f} measured ({estimated / measured - 1:+.0%})"
                )
            planned, taken = sum(way.memory.values()), max(1, stop(server, machine.is_gpu))
            print(
                f"{case}: {planned / 1e9:.3f} GB planned, {taken / 1e9:.3f} taken "
                f"({planned / taken - 1:+.1%})",
                flush=True,
            )


if __name__ == "__main__":
    main()

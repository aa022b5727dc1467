"""Experts in host memory: our cache beside vLLM's ``--cpu-offload-gb`` and the resident model.

    python -m benchmarks.gpu.offload --trace qwen.route.csv [--layers 48] [--share 0.25]
    python -m benchmarks.gpu.offload --model gpt-oss-120b --card 24GB --engines cached --trace ...

Weights are random, so routing is replayed: uniformly random, or from a trace with the columns
step, layer, slot and expert (docs/offload.md names one). A trace with fewer choices than the model
repeats them. It is played once from an empty cache, and its second half is timed. Times are by
the clock, but for the resident engine's, which leave out the host and so make the bound stricter.
"""

import argparse
import csv
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import gpt_oss
from benchmarks.gpu.decode import QWEN3_30B
from benchmarks.gpu.tracing import Tracer, other_plugins
from quantdock.memory import parse_size

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
MODELS = {
    "qwen3-30b": QWEN3_30B
    | {"num_hidden_layers": 48, "max_position_embeddings": 40960, "quantization_config": GPTQ},
    "gpt-oss-120b": gpt_oss.CONFIG
    | {"num_hidden_layers": 36, "num_local_experts": 128, "vocab_size": 201088},
}
RESIDENT, CACHED, STOCK = ENGINES = "resident", "cached", "stock"
LINK = "link only"  # the cached engine, with the CPU's share held at nothing
TRACE, PROMPT, PROMPT_TOKENS = "trace", "prompt", 8192
USERS = {1: 24, 8: 8, 32: 5}  # and the steps that are timed
EXPERTS, ROWS, USERS_APART = 128, 8192, 97
CONTEXT_BYTES = 10**9  # of a card, that torch's allocator does not see


class Replay:
    """One of vLLM's routing strategies. Its table can change after graphs are captured."""

    supports_monolithic_logits = False

    def __init__(self, layers: int, top_k: int) -> None:
        self.table = torch.empty(ROWS, layers, top_k, dtype=torch.int32, device="cuda")
        self.rows = torch.arange(PROMPT_TOKENS, device="cuda") * USERS_APART * layers
        self.weights = torch.full((PROMPT_TOKENS, top_k), 1 / top_k, device="cuda")
        self.calls = self.rows.new_zeros(())
        self.play(None)

    def play(self, trace: Tensor | None) -> None:
        _, layers, top_k = self.table.shape
        draws = (torch.rand(ROWS, EXPERTS, device="cuda").topk(top_k)[1] for _ in range(layers))
        self.table.copy_(torch.stack(list(draws), 1))
        if trace is not None:
            self.table[: len(trace)] = trace[:, :layers, torch.arange(top_k) % trace.shape[2]]
        self.calls.fill_(-1)

    def route_tokens(
        self, hidden_states: Tensor, indices_type: Any, **_: Any
    ) -> tuple[Tensor, ...]:
        tokens, table = len(hidden_states), self.table.flatten(0, 1)
        rows = self.calls.add_(1).view(1)
        ids = table.index_select(
            0, rows if tokens == 1 else (rows + self.rows[:tokens]) % len(table)
        )
        return self.weights[:tokens], ids.to(indices_type or torch.int32)


def read_trace(path: Path) -> Tensor:
    """[tokens, layers, choices], of the steps in which every layer chose."""
    steps: dict[str, dict[tuple[int, int], int]] = {}
    for row in csv.DictReader(line for line in path.open() if not line.startswith("#")):
        place = int(row["layer"]), int(row["slot"])
        steps.setdefault(row["step"], {})[place] = int(row["expert"])
    fullest = max(steps.values(), key=len)
    whole = [
        [step[key] for key in sorted(step)]
        for step in steps.values()
        if step.keys() == fullest.keys()
    ]
    return torch.tensor(whole).unflatten(1, (max(fullest)[0] + 1, -1))


def link_rate() -> float:
    """Bytes a second, by the copy engine."""
    source = torch.empty(1 << 29, dtype=torch.uint8, pin_memory=True)
    target, times = source.cuda(), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - start)
    return len(source) / min(times)


def experts_bytes(config: dict[str, Any]) -> int:
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    bits = 4.125 if config["quantization_config"] == GPTQ else 4.25
    return int(config["num_hidden_layers"] * EXPERTS * 3 * config["hidden_size"] * inner * bits / 8)


def options_of(name: str, config: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    total = experts_bytes(config)
    if name == STOCK:
        os.environ["VLLM_PLUGINS"] = other_plugins()
        offloaded = (1 - args.share) * total / 2**30
        return {"cpu_offload_gb": offloaded, "cpu_offload_params": {"experts"}}
    options: dict[str, Any] = {"quantization": "quantdock"}
    if name == CACHED and args.card:
        card, whole = parse_size(args.card, "--card"), torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((card - CONTEXT_BYTES) / whole)
        options["gpu_memory_utilization"] = card / whole
    if name == CACHED:
        memory = "auto" if args.card else int(args.share * total)
        options["additional_config"] = {"expert_memory": memory, "expert_threads": args.threads}
    return options


def engine(name: str, config: dict[str, Any], args: argparse.Namespace, pipe: Any) -> None:
    """Says what it holds, then answers each load with its seconds and the cache's counts."""
    start = time.perf_counter()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(
        VLLM_MOE_ROUTING_SIMULATION_STRATEGY="replay", VLLM_ENABLE_V1_MULTIPROCESSING="0"
    )
    options = {"gpu_memory_utilization": 0.02} | options_of(name, config, args)
    from vllm import LLM, SamplingParams
    from vllm.model_executor.layers.fused_moe.router import routing_simulator_router as routers

    replay = Replay(config["num_hidden_layers"], config["num_experts_per_tok"])
    routers.RoutingSimulator.register_strategy("replay", replay)
    (folder := Path(tempfile.mkdtemp())).joinpath("config.json").write_text(json.dumps(config))
    llm = LLM(
        str(folder), load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=False,
        max_model_len=PROMPT_TOKENS + 16, max_num_batched_tokens=PROMPT_TOKENS, max_num_seqs=32,
        kv_cache_memory_bytes=1 << 30, compilation_config={"cudagraph_capture_sizes": list(USERS)},
        **options,
    )  # fmt: skip
    (experts,) = llm.apply_model(offloaded) if name == CACHED else (None,)
    cache, sharing = (experts.cache, experts.sharing) if experts else (None, None)
    highest = float(sharing.balance[1]) if sharing else 0
    core, tracer = llm.llm_engine, Tracer()

    def run(users: int, prompt: int, warm: int, timed: int) -> list[float]:
        """For each of the ``timed`` steps that follow the ``warm`` ones."""
        tokens = warm + timed + 2 * bool(warm)  # so that the scheduler runs ahead to the end
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        for _ in range(users):
            core.add_request(
                uuid.uuid4().hex, {"type": "token", "prompt_token_ids": [7] * prompt}, params
            )

        def mark(outputs: int) -> Tensor:
            while outputs:
                outputs -= bool(core.step())
            torch.cuda.synchronize()
            return torch.tensor(
                [time.perf_counter(), *(cache.counts if cache else (0, 0, 0, 0))],
                dtype=torch.float64,
            )

        first = mark(warm)
        if name == RESIDENT:
            tracer.start_trace()
        spent = mark(timed) - first
        if name == RESIDENT:
            spent[0] = sum(tracer.busy_milliseconds().values()) / 1e3
        while core.has_unfinished_requests():
            core.step()
        return (spent / timed).tolist()

    run(1, PROMPT_TOKENS, 0, 1)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    sizes = torch.cuda.memory_allocated(), torch.cuda.max_memory_reserved(), host
    pipe.send((time.perf_counter() - start, *sizes))
    while request := pipe.recv():
        load, shares = request
        if sharing:
            sharing.balance[:2] = shares * torch.tensor([sharing.share, highest])
        trace = read_trace(args.trace) if load == TRACE else None
        replay.play(trace)
        if trace is not None:
            if cache:
                cache.clear()
            pipe.send(run(1, 1, len(trace) // 2 - 2, len(trace) // 2))
        elif load == PROMPT:
            pipe.send(run(1, PROMPT_TOKENS, 0, 1))
        else:
            pipe.send(run(load, 1, 2, USERS[load]))


def offloaded(model: Any) -> Any:
    return model.quantdock.loader.placement.experts


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", choices=MODELS, default="qwen3-30b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--share", type=float, default=0.25, help="of the experts, on the card")
    parser.add_argument("--card", help="hold our engine to this size instead, and use auto")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--threads", default="auto", help="our expert_threads")
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gate", type=Path, help="once all have started, wait for this file")
    args = parser.parse_args()
    config = MODELS[args.model] | ({"num_hidden_layers": args.layers} if args.layers else {})
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in args.engines:
        pipes[name], theirs = context.Pipe()
        context.Process(target=engine, args=(name, config, args, theirs)).start()
        theirs.close()
    for name in list(pipes):
        try:
            seconds, *sizes = pipes[name].recv()
            held, peak, host = (f"{size / 1e9:.2f} GB" for size in sizes)
            print(f"{name}: {seconds:.0f} s to start; GPU {held}, peak {peak}; host's peak {host}")
        except EOFError:
            print(name, "did not start")
            del pipes[name]
    print(f"{len(pipes)} engines are ready", flush=True)
    while args.gate and not args.gate.exists():
        time.sleep(0.2)
    rate, total, layers = link_rate(), experts_bytes(config), config["num_hidden_layers"]
    print(f"experts {total / 1e9:.2f} GB; link {rate / 1e9:.1f} GB/s, so {total / rate:.3f} s")
    for load in [*[TRACE] * bool(args.trace), *USERS, PROMPT]:
        found, twin = {}, {LINK: pipes[CACHED]} if CACHED in pipes and load != PROMPT else {}
        for name, pipe in (pipes | twin).items():
            rounds = [(pipe.send((load, name != LINK)), pipe.recv())[1] for _ in range(args.rounds)]
            found[name] = [statistics.median(each) for each in zip(*rounds, strict=True)]
        for name, (seconds, hits, misses, fetched, computed) in found.items():
            row = [f"{1e3 * seconds:.2f} ms"]
            if fetched:
                row.append(f"hits {hits / max(1, hits + misses):.1%}, {fetched / 1e6:.0f} MB")
                row.append(f"CPU {computed / max(1, misses):.0%} of the misses")
            if fetched and STOCK in found:
                row.append(f"{found[STOCK][0] / seconds:.2f}x stock")
            if fetched and RESIDENT in found:
                own, missed = found[RESIDENT][0], misses * total / (layers * EXPERTS)
                bound = max(own, total / rate) if load == PROMPT else own + missed / rate
                row.append(f"{seconds / bound:.2f} of the bound")
            print(f"{load!s:>6} {name:>9}:", "; ".join(row), flush=True)
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()

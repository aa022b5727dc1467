"""Speculative decoding in real vLLM with dummy weights: our back end beside Humming.

    python -m benchmarks.gpu.speculation [--kinds ngram eagle] [--profile]

Model and draft have 4-bit layers and dense heads. vLLM accepts drafts by lot, from the request's
seed, so every engine takes the same steps. The engines start together (about 11 GiB of GPU memory
each) and then take turns. Speed is the difference of two output lengths, which leaves the prompt
out. `--profile` adds where a step's time goes for one user, on the host and on the card.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import Counter
from functools import partial, reduce
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.decode import LLAMA3_8B, PACKED_HEAD, PROMPT, STOCK_STEPS, selection, summary
from benchmarks.gpu.tracing import Tracer, other_plugins

LLAMA3_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
# No Llama has an MTP block. MiMo is one that has, but for a bias in its attention.
MIMO = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}
KINDS = {  # what the model's and the draft's configs change in Llama-3-8B's
    "none": ({}, None),
    "ngram": ({}, None),
    "eagle": ({}, {"num_hidden_layers": 1}),
    "draft_model": ({}, LLAMA3_1B),
    "mtp": (MIMO, None),
}
PEER, DENSE_DRAFT_HEAD = "Humming", "dense-draft-head"
SWITCHES = {STOCK_STEPS: "QUANTDOCK_QUICK_STEPS", DENSE_DRAFT_HEAD: "QUANTDOCK_DRAFT_HEADS"}
DRAFTS, TOKENS_A_STEP = 3, 2.5
USERS, SHORT, LONG = (1, 16), 40, 400
HOST_PARTS = (  # of the runner. Those that are indented lie within the one above.
    "execute_model",
    "  prepare_inputs",
    "  prepare_attn",
    "  model_state.prepare_attn",
    "sample_tokens",
    "  sample",
    "  postprocess_sampled",
    "  speculator.propose",
)

Key = tuple[str, str]  # the kind of speculation and the back end


class Profiler(Tracer):
    """vLLM mixes this into its worker."""

    model_runner: Any

    def time_the_host(self) -> None:
        self._spent, self._calls = Counter[str](), Counter[str]()

        def timed(part: str, method: Any, *args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), method(*args, **kwargs)
            self._spent[part] += 1e6 * (time.perf_counter() - start)
            self._calls[part] += 1
            return result

        for part in HOST_PARTS:
            *path, name = part.strip().split(".")
            if owner := reduce(getattr, path, self.model_runner):
                setattr(owner, name, partial(timed, part, getattr(owner, name)))

    def host_totals(self) -> dict[str, float]:
        whole = {"the engine's thread, with the scheduler": 1e6 * time.thread_time()}
        return whole | dict(self._spent) | {"steps": self._calls["sample_tokens"]}

    def card_totals(self) -> dict[str, float]:
        busy = {name: 1e3 * spent for name, spent in self.busy_milliseconds().items()}
        names = [event.name for event in self._trace.events()]
        launches = sum("Launch" in name or "MemcpyAsync" in name for name in names)
        return {"all": sum(busy.values()), "launches from the host": launches} | busy


def folder_of(name: str, changes: dict[str, Any], packs_head: bool = False) -> str:
    """At a fixed path, because vLLM's cache of compiled graphs goes by it."""
    packing = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    config = LLAMA3_8B | changes | {"quantization_config": packing | {"lm_head": packs_head}}
    folder = Path(tempfile.gettempdir(), f"quantdock-{name}")
    folder.mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def load(kind: str, back_end: str) -> Any:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    if back_end == PEER:
        os.environ["VLLM_PLUGINS"] = other_plugins()
    if back_end in SWITCHES:
        os.environ[SWITCHES[back_end]] = "0"
    from vllm import LLM

    model, draft = KINDS[kind]
    speculation = {
        "method": kind,
        "num_speculative_tokens": DRAFTS,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": TOKENS_A_STEP,
    }
    if draft:
        speculation["model"] = folder_of(f"{kind}-{back_end}-draft", draft)
    return LLM(
        folder_of(f"{kind}-{back_end}", model, back_end == PACKED_HEAD),
        speculative_config=None if kind == "none" else speculation,
        load_format="dummy",
        skip_tokenizer_init=True,
        worker_extension_cls="benchmarks.gpu.speculation.Profiler",
        max_model_len=2048,
        max_num_seqs=max(USERS),
        max_num_batched_tokens=4096,
        enable_prefix_caching=False,
        disable_log_stats=False,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=2 << 30,
        compilation_config={
            "decode_cudagraph_capture_request_sizes": list(USERS),
            "prefill_cudagraph_capture_token_sizes": [PROMPT],
        },
        **selection(back_end, 4),
    )


def engine(key: Key, connection: Connection) -> None:
    """Say that it has started, then call each function that it is sent on its ``LLM``."""
    llm = load(*key)
    rates(llm)  # whatever is compiled on first use
    connection.send(None)
    while call := connection.recv():
        connection.send(call(llm))
    llm.llm_engine.engine_core.shutdown()


def seconds(llm: Any, users: int, tokens: int) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(i, i + PROMPT))} for i in range(users)]
    params = SamplingParams(
        temperature=0, seed=0, max_tokens=tokens, ignore_eos=True, detokenize=False
    )
    start, outputs = time.perf_counter(), llm.generate(prompts, params, use_tqdm=False)
    elapsed = time.perf_counter() - start
    assert all(len(output.outputs[0].token_ids) == tokens for output in outputs)
    return elapsed


def rates(llm: Any) -> list[float]:
    return [n * (LONG - SHORT) / (seconds(llm, n, LONG) - seconds(llm, n, SHORT)) for n in USERS]


def tokens_a_step(llm: Any) -> float:
    counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    accepted = counts.get("vllm:spec_decode_num_accepted_tokens", 0)
    return float(1 + accepted / counts.get("vllm:spec_decode_num_drafts", 1))


def profile(llm: Any) -> str:
    def on_the_host(tokens: int) -> Counter[str]:
        before = llm.collective_rpc("host_totals")[0]
        seconds(llm, 1, tokens)
        return Counter(llm.collective_rpc("host_totals")[0]) - Counter(before)

    def on_the_card(tokens: int) -> Counter[str]:
        llm.collective_rpc("start_trace")
        seconds(llm, 1, tokens)
        return Counter(llm.collective_rpc("card_totals")[0])

    llm.collective_rpc("time_the_host")
    middle, lines = 2 * SHORT, []
    short = on_the_host(SHORT)
    host, few = on_the_host(2 * LONG) - short, on_the_host(middle) - short
    card = on_the_card(middle) - on_the_card(SHORT)  # last, since tracing leaves launches slower
    steps = host.pop("steps")
    for where, totals, count in ("host", host, steps), ("card", card, few["steps"]):
        parts = card.most_common(28) if totals is card else sorted(host.items(), key=_host_order)
        lines += [f"  {where} {total / count:7.1f}  {part}" for part, total in parts]
    return "\n".join(lines)


def _host_order(item: tuple[str, float]) -> int:
    return HOST_PARTS.index(item[0]) if item[0] in HOST_PARTS else -1


def ask(connection: Connection, function: Any) -> Any:
    connection.send(function)
    return connection.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["ngram", "eagle"])
    back_ends = [PEER, "quantdock", PACKED_HEAD, *SWITCHES]
    parser.add_argument("--back-ends", nargs="+", choices=back_ends, default=back_ends[:2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--gate", type=Path, help="once all have started, wait for this file")
    args = parser.parse_args()
    context, engines = multiprocessing.get_context("spawn"), {}
    for key in product(args.kinds, args.back_ends):
        engines[key], theirs = context.Pipe()
        context.Process(target=engine, args=(key, theirs)).start()
        theirs.close()
    for key, connection in list(engines.items()):
        try:
            connection.recv()
        except (EOFError, OSError):
            print(*key, "did not start")
            del engines[key]
    print(f"{len(engines)} engines are ready", flush=True)
    while args.gate and not args.gate.exists():
        time.sleep(0.2)
    turns = [{key: ask(each, rates) for key, each in engines.items()} for _ in range(args.rounds)]
    titles = (f"{f'tokens/s for {users}':>20} {'speed-up':>8}" for users in USERS)
    print(f"\n{'':30}", *titles, "tokens a step")
    for key, connection in engines.items():
        first, cells = next(other for other in engines if other[0] == key[0]), []
        for i in range(len(USERS)):
            ratio = statistics.median(turn[key][i] / turn[first][i] for turn in turns)
            cells.append(f"{summary([turn[key][i] for turn in turns])} {ratio:8.2f}")
        print(f"{' '.join(key):30}", *cells, f"{ask(connection, tokens_a_step):13.2f}", flush=True)
    for key, connection in engines.items():
        if args.profile:
            print(f"\n{' '.join(key)}: microseconds a step\n{ask(connection, profile)}", flush=True)
        connection.send(None)


if __name__ == "__main__":
    main()

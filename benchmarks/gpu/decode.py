"""Real vLLM with dummy weights: our back end beside the stock ones.

    python -m benchmarks.gpu.decode [--model llama-3-8b qwen3-30b] [--bits 4 2]
    python -m benchmarks.gpu.decode --model gpt-oss-20b --bits 4 --back-ends quantdock stock Triton

gpt-oss is read from files in its published layout, and routes for itself.

The engines start together (about 9 GiB of GPU memory each) and then take turns. Decoding speed is
the difference of two output lengths, which leaves the prompt out. The pause is the slowest first
use of a prompt length or batch size, less the time of its second use. The control is the same model
cut to one layer. It shows how fast the host can drive an engine: a figure near it says nothing of
the kernels. The last table leaves the host out: it is the time in which the GPU is busy for each
step, by torch's profiler. The share of bandwidth is the bytes of the weights that one user's step
reads, over the card's rated bytes a second, and is given for models without experts.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import gpt_oss
from benchmarks.gpu.tracing import EXTENSION, other_plugins

LLAMA3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
}
QWEN3_30B = LLAMA3_8B | {  # cut to a third of its layers
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
GPT_OSS = "gpt-oss-20b"
MODELS = {"llama-3-8b": LLAMA3_8B, "qwen3-30b": QWEN3_30B, GPT_OSS: gpt_oss.CONFIG}
STOCK = "stock"  # whichever kernels vLLM chooses
PEERS, PACKED_HEAD, CONTROL = (STOCK, "Humming", "Marlin", "Triton"), "packed-head", "control"
SERIAL = "serial"  # torch.compile's own kernels do not start while ours drain
STOCK_STEPS = "stock-steps"  # our kernels, with all of the launches that vLLM makes in a step
BACK_ENDS = ("quantdock", PACKED_HEAD, SERIAL, STOCK_STEPS, *PEERS, CONTROL)
PROMPT, LONG_PROMPT, SHORT, LONG = 128, 2048, 16, 144
FIRST_USES = [*((1, n, 2) for n in (5, 40, 90, 200, 500, 1300, 2048)), (3, 9, 3), (21, 9, 3)]
ROUNDS, FIRST_TOKENS = 21, 5  # a shared host's speed can swing by a quarter within a second

Key = tuple[str, int, str]  # the model, the bits and the back end


def selection(back_end: str, bits: int) -> dict[str, str]:
    if back_end not in PEERS:
        return {"quantization": "omniquant"}
    if bits != 4:  # stock GPTQ refuses other widths, which only Humming's own method takes
        return {"quantization": "humming"}
    layers = ["linear_backend", "moe_backend"]
    return {} if back_end == STOCK else dict.fromkeys(layers, back_end.lower())


def folder_of(key: Key) -> Path:
    """At a fixed path, because vLLM's cache of compiled graphs goes by it."""
    (model, bits, back_end), config = key, dict(MODELS[key[0]])
    if back_end == CONTROL:
        config["num_hidden_layers"] = 1
    if model == GPT_OSS:
        folder = Path(tempfile.gettempdir(), f"quantdock-{model}-{config['num_hidden_layers']}")
        if not (folder / "config.json").exists():
            gpt_oss.write(folder, config)
        return folder
    config["quantization_config"] = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": 128,
        "desc_act": False,
        "sym": True,
        "lm_head": back_end == PACKED_HEAD,
    }
    folder = Path(tempfile.gettempdir(), "-".join(map(str, ("quantdock", *key))))
    folder.mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def engine(key: Key, folder: Path, connection: Connection) -> None:
    """Say how long starting took and reading the weights must, then time each request."""
    (model, bits, back_end), start = key, time.perf_counter()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    if model != GPT_OSS:
        os.environ["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = "uniform_random"
    if back_end in PEERS:
        os.environ["VLLM_PLUGINS"] = other_plugins()
    if back_end == STOCK_STEPS:
        os.environ["QUANTDOCK_QUICK_STEPS"] = "0"
    from vllm import LLM, SamplingParams

    config = json.loads((folder / "config.json").read_text())
    llm = LLM(
        str(folder),
        load_format="auto" if model == GPT_OSS else "dummy",
        skip_tokenizer_init=True,
        worker_extension_cls=EXTENSION,
        max_model_len=LONG_PROMPT + SHORT,
        max_num_seqs=32,
        max_num_batched_tokens=4096,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=config["num_hidden_layers"] * config["num_key_value_heads"] * 5 << 20,
        compilation_config={
            "cudagraph_capture_sizes": [1, 16, 32],
            "inductor_compile_config": {"triton.enable_pdl": False} if back_end == SERIAL else {},
        },
        **selection(back_end, bits),
    )
    connection.send((time.perf_counter() - start, llm.collective_rpc("reading_seconds")[0]))
    while request := connection.recv():
        batch, prompt, tokens, traced = request
        if traced:
            llm.collective_rpc("start_trace")
        prompts = [{"prompt_token_ids": list(range(i, i + prompt))} for i in range(batch)]
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        if traced:
            elapsed = sum(llm.collective_rpc("busy_milliseconds")[0].values()) / 1e3
        connection.send(elapsed)
        assert all(len(output.outputs[0].token_ids) == tokens for output in outputs)
    # While anything refers to `llm`, its engine lives on and this process waits for it.
    llm.llm_engine.engine_core.shutdown()


def seconds(connection: Connection, *request: int, traced: bool = False) -> float:
    """Of a batch size, a prompt length and a number of new tokens. If ``traced``, the GPU's."""
    connection.send((*request, traced))
    return float(connection.recv())


def one_round(connection: Connection) -> tuple[float, float, float]:
    """Tokens a second at batch 1 and 32, and milliseconds to the first token of a long prompt."""

    def rate(batch: int) -> float:
        long, short = (seconds(connection, batch, PROMPT, tokens) for tokens in (LONG, SHORT))
        return batch * (LONG - SHORT) / (long - short)

    first = statistics.median(seconds(connection, 1, LONG_PROMPT, 1) for _ in range(FIRST_TOKENS))
    return rate(1), rate(32), 1e3 * first


def summary(figures: Sequence[float]) -> str:
    """The median, and how far the middle half reaches to each side of it on average."""
    low, median, high = statistics.quantiles(figures)
    return f"{median:14.1f} ±{(high - low) / 2 / median:4.0%}"


def busy_milliseconds(connection: Connection, batch: int) -> float:
    long, short = (seconds(connection, batch, PROMPT, n, traced=True) for n in (3 * SHORT, SHORT))
    return 1e3 * (long - short) / (2 * SHORT)


def worst_pause(connection: Connection) -> float:
    return 1e3 * max(seconds(connection, *use) - seconds(connection, *use) for use in FIRST_USES)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=["llama-3-8b"])
    parser.add_argument("--bits", nargs="+", type=int, default=[4, 2])
    parser.add_argument(
        "--back-ends",
        nargs="+",
        default=["quantdock", "Humming", CONTROL],
        help=f"of {', '.join(BACK_ENDS)}",
    )
    parser.add_argument(
        "--gate", type=Path, help="once all have started, wait until this file exists"
    )
    args = parser.parse_args()
    context, engines, starts, floors = multiprocessing.get_context("spawn"), {}, {}, {}
    for key in product(args.model, args.bits, args.back_ends):
        engines[key], theirs = context.Pipe()
        context.Process(target=engine, args=(key, folder_of(key), theirs)).start()
        theirs.close()
    for key, connection in list(engines.items()):
        try:
            starts[key], floors[key] = connection.recv()
        except (EOFError, OSError):
            print("{} {}-bit {} did not start".format(*key))
            del engines[key]
    print(f"{len(engines)} engines are ready", flush=True)
    while args.gate and not args.gate.exists():
        time.sleep(0.2)
    pauses = {key: worst_pause(connection) for key, connection in engines.items()}
    rounds: dict[Key, list[Any]] = {key: [] for key in engines}
    for _ in range(ROUNDS):
        for key, connection in engines.items():
            rounds[key].append(one_round(connection))
    titles = "tokens/s at batch 1", "at batch 32", "first token, ms"
    print(f"\n{'':30}", *(f"{title:>20}" for title in titles), " pause, ms  start, s")
    for key, figures in rounds.items():
        name, rest = "{} {}-bit {}".format(*key), f"{pauses[key]:10.0f} {starts[key]:9.0f}"
        print(f"{name:<30}", *map(summary, zip(*figures, strict=True)), rest, flush=True)
    print(f"\n{'':30} busy ms at batch 1  at 32  share of bandwidth: by tokens/s, while busy")
    for key, connection in engines.items():  # last, since tracing leaves launches slower
        one, many = (busy_milliseconds(connection, batch) for batch in (1, 32))
        line = f"{'{} {}-bit {}'.format(*key):<30} {one:18.2f} {many:6.2f}"
        if MODELS[key[0]] is LLAMA3_8B:
            rate = statistics.median(figures[0] for figures in rounds[key])
            line += f" {floors[key] * rate:32.1%} {floors[key] * 1e3 / one:11.1%}"
        print(line, flush=True)
        connection.send(None)


if __name__ == "__main__":
    main()

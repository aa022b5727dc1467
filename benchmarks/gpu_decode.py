"""Real vLLM on a Llama-3-8B shape with dummy weights: our back end beside stock Humming.

    python benchmarks/gpu_decode.py [--bits 4 2]

The engines start together (about 9 GiB of GPU memory each) and then take turns. Decoding speed is
the difference of two output lengths, which leaves the prompt out. The control is the same model cut
to one layer. It shows how fast the host can drive an engine: a figure near it says nothing of the
kernels.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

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
BACK_ENDS = ("quantdock", "Humming")
CONTROL = "control"
PROMPT, LONG_PROMPT, SHORT, LONG = 128, 2048, 16, 144
ROUNDS = 3


def selection(back_end: str, bits: int) -> dict[str, str]:
    if back_end != "Humming":
        return {"quantization": "omniquant"}
    # Stock GPTQ refuses other widths, which only Humming's own method takes.
    return {"linear_backend": "humming"} if bits == 4 else {"quantization": "humming"}


def engine(back_end: str, bits: int, connection: Connection) -> None:
    """Answer each (batch, prompt tokens, new tokens) with the seconds that it took."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    if back_end == "Humming":
        os.environ["VLLM_PLUGINS"] = ",".join(other_plugins())
    from vllm import LLM, SamplingParams

    quantization = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": 128,
        "desc_act": False,
        "sym": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = {**LLAMA3_8B, "quantization_config": quantization}
        if back_end == CONTROL:
            config["num_hidden_layers"] = 1
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=LONG_PROMPT + SHORT,
            max_num_seqs=32,
            max_num_batched_tokens=4096,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.1,
            kv_cache_memory_bytes=2 << 30,
            compilation_config={"cudagraph_capture_sizes": [1, 16, 32]},
            **selection(back_end, bits),
        )
        while request := connection.recv():
            batch, prompt, tokens = request
            prompts = [{"prompt_token_ids": list(range(i, i + prompt))} for i in range(batch)]
            params = SamplingParams(
                temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
            )
            start = time.perf_counter()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            connection.send(time.perf_counter() - start)
            assert all(len(output.outputs[0].token_ids) == tokens for output in outputs)
        # While anything refers to `llm`, its engine lives on and this process waits for it.
        llm.llm_engine.engine_core.shutdown()


def other_plugins() -> list[str]:
    from importlib.metadata import entry_points

    return [
        plugin.name
        for plugin in entry_points(group="vllm.general_plugins")
        if plugin.name != "quantdock"
    ]


def one_round(connection: Connection) -> tuple[float, float, float]:
    """Tokens a second at batch 1 and 32, and milliseconds to the first token of a long prompt."""

    def seconds(*request: int) -> float:
        connection.send(request)
        return float(connection.recv())

    def rate(batch: int) -> float:
        return (
            batch * (LONG - SHORT) / (seconds(batch, PROMPT, LONG) - seconds(batch, PROMPT, SHORT))
        )

    return rate(1), rate(32), 1e3 * seconds(1, LONG_PROMPT, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--bits", nargs="+", type=int, default=[4, 2])
    parser.add_argument(
        "--gate", type=Path, help="once all have started, wait until this file exists"
    )
    args = parser.parse_args()
    context, engines = multiprocessing.get_context("spawn"), {}
    for bits, back_end in [*product(args.bits, BACK_ENDS), (args.bits[0], CONTROL)]:
        ours, theirs = context.Pipe()
        context.Process(target=engine, args=(back_end, bits, theirs)).start()
        theirs.close()
        engines[back_end, bits] = ours
    for key, connection in list(engines.items()):
        try:
            one_round(connection)
        except (EOFError, OSError):
            print("{} {}-bit did not start".format(*key))
            del engines[key]
    print(f"{len(engines)} engines are warm", flush=True)
    while args.gate and not args.gate.exists():
        time.sleep(0.2)
    rounds: dict[tuple[str, int], list[Any]] = {key: [] for key in engines}
    for _ in range(ROUNDS):
        for key, connection in engines.items():
            rounds[key].append(one_round(connection))
    print(f"\n{'':16} tokens/s at batch 1  at batch 32  ms to first token", flush=True)
    for (back_end, bits), figures in rounds.items():
        single, batched, first = map(statistics.median, zip(*figures, strict=True))
        print(
            f"{f'{back_end} {bits}-bit':<16} {single:19.1f} {batched:12.0f} {first:18.1f}",
            flush=True,
        )
        engines[back_end, bits].send(None)


if __name__ == "__main__":
    main()

"""Where a step's time goes under the loads that servers have, for each way to serve one model.

    python -m benchmarks.gpu.serving NAME=JSON ... [--config JSON] [--loads 64x4096 ...]

Each JSON is ``{"packed": bool, "plugin": bool, "env": {...}}`` with any further keyword of
``vllm.LLM``. The model is a quarter of Llama-3-8B (8 layers, a quarter of the vocabulary) with
dummy weights, so four times a figure is the whole's. The engines start together and take turns. A
figure is the time in which the GPU is busy, by torch's profiler, and so leaves the host out.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.gpu.tracing import EXTENSION, other_plugins

MODEL = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 8, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 32064, "max_position_embeddings": 131072,
    "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}  # fmt: skip
PACKING = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
ATTENTION = re.compile(
    r"flash|attn|attention|_tq_|turboquant|reduce_segments|stage[12]|kernel_mha", re.I
)
STEPS, PROMPT = 16, 8192


def engine(
    options: dict[str, Any], config: dict[str, Any], loads: list[list[int]], pipe: Any
) -> None:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(options.pop("env", {}), VLLM_MOE_ROUTING_SIMULATION_STRATEGY="uniform_random")
    if not options.pop("plugin", False):
        os.environ["VLLM_PLUGINS"] = other_plugins()
    import numpy as np
    from vllm import LLM, SamplingParams

    folder = Path(tempfile.mkdtemp())
    packing = {"quantization_config": PACKING} if options.pop("packed", False) else {}
    (folder / "config.json").write_text(json.dumps(config | packing))
    tokens = max(batch * (context + 4 * STEPS) for batch, context in loads) + 2 * PROMPT
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    cache = tokens * config["num_hidden_layers"] * config["num_key_value_heads"] * head * 4
    kind = options.get("kv_cache_dtype", "auto")
    cache = int(cache * (1 if kind == "auto" else 0.4 if kind.startswith("rotor") else 0.55))
    batches = sorted({batch for batch, _ in loads})
    llm = LLM(
        str(folder), load_format="dummy", skip_tokenizer_init=True,
        max_model_len=max(PROMPT, *(context for _, context in loads)) + 256,
        max_num_seqs=max(batches),
        max_num_batched_tokens=PROMPT, gpu_memory_utilization=0.02, kv_cache_memory_bytes=cache,
        compilation_config={"cudagraph_capture_sizes": batches},
        worker_extension_cls=EXTENSION, **options,
    )  # fmt: skip

    def busy(prompts: np.ndarray, new: int, traced: bool = True) -> Counter[str]:
        if traced:
            llm.collective_rpc("start_trace")
        params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        core = llm.llm_engine.engine_core
        core.call_utility("pause_scheduler", "keep", False)  # so that all begin in one step
        llm.enqueue([{"prompt_token_ids": p} for p in prompts.tolist()], params, use_tqdm=False)
        core.call_utility("resume_scheduler")
        llm.wait_for_completion(use_tqdm=False)
        return Counter(llm.collective_rpc("busy_milliseconds")[0] if traced else {})

    def median(prompts: np.ndarray, new: int) -> Counter[str]:
        """Now and then the profiler loses a step."""
        return sorted((busy(prompts, new) for _ in range(3)), key=Counter.total)[1]

    draw = lambda *shape: np.random.randint(5, 30000, shape)  # noqa: E731
    busy(draw(2, PROMPT), 2, traced=False)
    pipe.send("ready")
    while load := pipe.recv():
        try:
            if load == "prompt":
                pipe.send(
                    sorted((busy(draw(1, PROMPT), 1) for _ in range(3)), key=Counter.total)[1]
                )
                continue
            prompts = draw(*load)
            busy(prompts, 2, traced=False)  # the prefix cache now holds the prompts
            step, short = median(prompts, 2 + STEPS), median(prompts, 2)
            step.subtract(short)
            pipe.send(Counter({name: ms / STEPS for name, ms in step.items()}))
        except Exception:
            traceback.print_exc()
            pipe.send(Counter())
    llm.llm_engine.engine_core.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("engines", nargs="+")
    parser.add_argument("--config", type=json.loads, default={}, help="changes to the model's")
    parser.add_argument("--loads", nargs="+", default=["1x128", "1x32768", "64x4096", "256x1024"])
    parser.add_argument("--kernels", type=Path, help="a JSON file for the time of every kernel")
    parser.add_argument("--gate", type=Path, help="once all have started, wait for this file")
    args = parser.parse_args()
    loads = [[int(n) for n in load.split("x")] for load in args.loads]
    context, pipes, kernels = multiprocessing.get_context("spawn"), {}, {}
    for name, options in (text.split("=", 1) for text in args.engines):
        pipes[name], theirs = context.Pipe()
        context.Process(
            target=engine, args=(json.loads(options), MODEL | args.config, loads, theirs)
        ).start()
        theirs.close()
    for name in list(pipes):
        try:
            pipes[name].recv()
        except EOFError:
            print(name, "did not start", flush=True)
            del pipes[name]
    print(f"{len(pipes)} engines are ready", flush=True)
    while args.gate and not args.gate.exists():
        time.sleep(0.2)
    print("ms a step, and attention's part:", *args.loads, f"a prompt of {PROMPT}", flush=True)
    for name, pipe in pipes.items():
        row = []
        for load in [*loads, "prompt"]:
            pipe.send(load)
            kernels[f"{name} {load}"] = times = pipe.recv()
            attention = sum(ms for kernel, ms in times.items() if ATTENTION.search(kernel))
            row.append(f"{times.total():7.3f} ({attention:6.3f})")
        print(f"{name:18}", *row, flush=True)
        pipe.send(None)
        if args.kernels:
            args.kernels.write_text(json.dumps(kernels))


if __name__ == "__main__":
    main()

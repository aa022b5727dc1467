"""Published formats on our GPU kernel, beside the kernel that stock vLLM picks for each.

    python -m benchmarks.gpu.formats [--gguf Q4_K Q6_K [--llama-cpp]]

A time is in microseconds, summed over Llama-3-8B's four layer shapes, in bf16, with a small
ordinary kernel between launches. The peer is vLLM's own layer, loaded from the compressed-tensors
form of the same weight. Every result is checked against a float32 product. GGUF's types, for
which vLLM has no kernel, are set against our own 4 bits, by time and by file bytes a second.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.decode import LLAMA3_8B
from benchmarks.gpu.kernels import MODELS
from benchmarks.peers.ggml import cuda_products
from quantdock.bench.gpu_timing import past_the_cache, relative_error, separated_microseconds
from quantdock.checkpoint.config.dialects import compressed_tensors
from quantdock.checkpoint.formats import COMPRESSED_TENSORS, write_layer
from quantdock.checkpoint.formats.compressed_tensors import scheme_of
from quantdock.kernels.cuda import KERNEL
from quantdock.weight import FP8, MXFP4, NVFP4, Weight, blocks
from quantdock.weight.synthetic import random_float_weight, random_weight

BATCHES = (1, 16, 64, 2048)
DTYPE = torch.bfloat16
FORMATS: dict[str, Callable[..., Weight]] = {
    "4-bit, group 128": partial(random_weight, bits=4, group_size=128, symmetric=True),
    "8-bit, group 128": partial(random_weight, bits=8, group_size=128, symmetric=True),
    "FP8 by channel": partial(random_float_weight, decoding=FP8),
    "NVFP4": partial(random_float_weight, decoding=NVFP4),
    "MXFP4": partial(random_float_weight, decoding=MXFP4),
}


@contextmanager
def stock_vllm(weight: Weight) -> Iterator[Any]:
    """vLLM's own quantization config for a model whose layers are like ``weight``."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.utils.torch_utils import set_default_torch_dtype

    settings = compressed_tensors.write({"layer": scheme_of(weight)}, [])
    with tempfile.TemporaryDirectory() as folder:
        config = LLAMA3_8B | {"quantization_config": settings}
        Path(folder, "config.json").write_text(json.dumps(config))
        arguments = EngineArgs(folder, dtype=DTYPE, load_format="dummy", skip_tokenizer_init=True)
        engine = arguments.create_engine_config()
        with set_current_vllm_config(engine), set_default_torch_dtype(DTYPE):
            init_distributed_environment(1, 0, f"file://{folder}/ranks", 0)
            ensure_model_parallel_initialized(1, 1)
            yield engine.quant_config


def stock_layer(config: Any, weight: Weight) -> Any:
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    with torch.device("cuda"):
        layer = ColumnParallelLinear(
            weight.in_features, weight.out_features, False, quant_config=config, prefix="layer"
        )
    for suffix, tensor in write_layer(COMPRESSED_TENSORS, weight).items():
        parameter = getattr(layer, suffix)
        parameter.weight_loader(parameter, tensor)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def weight_of(kind: str, shape: tuple[int, int]) -> Weight:
    weight = FORMATS[kind](*shape, device="cuda")
    if (divisors := weight.divisors) is not None:  # a file has one for the whole layer
        weight.scales.mul_(divisors[:, None]).copy_(weight.scales.to(torch.float8_e4m3fn))
        weight.scales.div_(divisors.fill_(float(divisors[0]))[:, None])
    return weight


def compare(kind: str) -> None:
    times, errors = torch.zeros(2, len(BATCHES)), [0.0, 0.0]
    with stock_vllm(weight_of(kind, (128, 256))) as config:
        for shape in MODELS["8b"]:
            weight = weight_of(kind, shape)
            copies, dense = past_the_cache(KERNEL.pack(weight, DTYPE)), weight.dequantize()
            layers = [stock_layer(config, weight) for _ in {id(copy) for copy in copies}]
            contenders: list[list[Callable[[Tensor], Tensor]]] = [
                [
                    partial(KERNEL.multiply, packed=c, layout=weight.layout, bias=None)
                    for c in copies
                ],
                [partial(each.quant_method.apply, each) for each in layers]
                * (len(copies) // len(layers)),
            ]
            for column, tokens in enumerate(BATCHES):
                x = torch.randn(tokens, shape[1], dtype=DTYPE, device="cuda")
                for row, runs in enumerate(contenders):
                    errors[row] = max(errors[row], relative_error(runs[0](x), x.float() @ dense.T))
                    times[row, column] += separated_microseconds([partial(run, x) for run in runs])
    parts = map(type, vars(layers[0].scheme).values())
    peer = next((part.__name__ for part in parts if "Kernel" in part.__name__), "vLLM")
    print(f"\n{kind:<34}" + "".join(f"{tokens:9}" for tokens in BATCHES) + "  error")
    for name, row_times, error in zip(("quantdock", peer), times, errors, strict=True):
        print(f"{name:<34}" + "".join(f"{time:9.1f}" for time in row_times) + f"  {error:.0e}")
    print(f"{'against the peer':<34}" + "".join(f"{r:8.2f}x" for r in times[1] / times[0]))


def time_blocks(kind: str | None, with_peer: bool = False) -> tuple[Tensor, list[float]]:
    """Of a GGUF type, or else of 4 bits with zero points; and the largest error. Ours is first."""
    times, errors = torch.zeros(1 + with_peer, len(BATCHES)), [0.0] * (1 + with_peer)
    for outputs, inputs in MODELS["8b"]:
        weight = random_weight(outputs, inputs, device="cuda")
        if kind:
            shape = outputs, inputs // blocks.TYPES[kind].length * blocks.TYPES[kind].nbytes
            data = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
            data &= 0b10011111  # so every float16 is small
            weight = blocks.from_blocks(kind, data)
        copies, dense = past_the_cache(KERNEL.pack(weight, DTYPE)), weight.dequantize()
        files = past_the_cache([data]) if with_peer else []
        for column, tokens in enumerate(BATCHES):
            x = torch.randn(tokens, inputs, dtype=DTYPE, device="cuda")
            expected = x.float() @ dense.T
            ways = [[[partial(KERNEL.multiply, x, copy, weight.layout, None) for copy in copies]]]
            if kind and with_peer:
                products = cuda_products(kind, tokens)
                ways.append([[partial(run, x, *each) for each in files] for run in products])
            for row, own in enumerate(ways):
                errors[row] = max(errors[row], *(relative_error(c[0](), expected) for c in own))
                times[row, column] += min(map(separated_microseconds, own))
    return times, errors


def compare_blocks(kinds: list[str], with_peer: bool) -> None:
    print(f"\n{'µs, and the rate of bytes':<26}" + "".join(f"{tokens:15}" for tokens in BATCHES))
    [own], _ = time_blocks(None)
    print(f"{'4-bit, group 128':<26}" + "".join(f"{time:8.1f}       " for time in own))
    for kind in kinds:
        known, names = blocks.TYPES[kind], (kind, f"{kind}, llama.cpp")
        for name, times, error in zip(names, *time_blocks(kind, with_peer), strict=False):
            rates = own / times * (8 * known.nbytes / known.length) / (4 + 20 / 128)
            cells = (f"{time:8.1f} ({rate:4.0%})" for time, rate in zip(times, rates, strict=True))
            print(f"{name:<26}" + "".join(cells) + f"  {error:.0e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--gguf", nargs="+", choices=blocks.TYPES, help="these in place of those")
    parser.add_argument("--llama-cpp", action="store_true", help="needs vllm-gguf-plugin 0.0.5")
    args = parser.parse_args()
    os.environ.update(VLLM_PLUGINS="", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    print(torch.cuda.get_device_name())
    if args.gguf:
        return compare_blocks(args.gguf, args.llama_cpp)
    for kind in args.format:
        compare(kind)
    return None


if __name__ == "__main__":
    main()

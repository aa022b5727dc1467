"""One layer of routed experts, ours beside Humming's, Marlin's and FP8. Needs vLLM.

    python -m benchmarks.gpu.experts [--model qwen3-30b ...] [--bits 4 2] [--peers Humming]

A time is in microseconds, for sorting, both products, the activation and the weighted sum, in fp16
with zero points and uniformly random routing. The peers make the calls that vLLM makes for them.
Layers replay in a CUDA graph with a small ordinary kernel between them, whose own time is taken
off. Weights rotate past L2, and every result is checked against float32.
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, product
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from benchmarks.peers import vllm_fp8
from quantdock.bench.gpu_timing import relative_error, separated_microseconds
from quantdock.kernels.base import Kernel, StackedProjection
from quantdock.kernels.cuda import EIGHT_BIT, KERNEL
from quantdock.layers.experts import Expert, QuantExperts
from quantdock.weight import Weight
from quantdock.weight.packing import pack_bits
from quantdock.weight.sharding import cut_outputs
from quantdock.weight.synthetic import random_weight


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    group_size: int = 128


MODELS = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "mixtral": Shape(8, 2, 4096, 14336),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880, 64),
    "deepseek-v2-lite": Shape(64, 6, 2048, 1408),  # the rules were not tuned on this one
}
BATCHES = (1, 16, 64, 256, 2048, 8192)
ROTATION_BYTES = 1 << 30  # a call reads few of its experts, so far more than L2 holds
OURS, ROUNDED = "quantdock", "quantdock, cuda-8bit"

Weights = tuple[list[Weight], list[Weight]]  # the gate with `up`, and `down`
Run = Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], Tensor]


def weights_of(shape: Shape, bits: int) -> Weights:
    def each(outputs: int, inputs: int) -> list[Weight]:
        return [
            random_weight(outputs, inputs, bits, shape.group_size, seed=seed, device="cuda")
            for seed in range(shape.experts)
        ]

    return each(2 * shape.inner, shape.hidden), each(shape.hidden, shape.inner)


def ours(shape: Shape, weights: Weights, kernel: Kernel = KERNEL) -> tuple[Run, list[Tensor]]:
    inner = shape.inner
    experts = (
        Expert(cut_outputs(first, 0, inner), cut_outputs(first, inner, 2 * inner), down)
        for first, down in zip(*weights, strict=True)
    )
    layer = QuantExperts(experts, dtype=torch.float16, rounds=kernel.rounds)
    up, down = (stacked.stack for stacked in layer.groups[0].products)

    def run(x: Tensor, ids: Tensor, shares: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        first, second = list(tensors[: len(up.tensors)]), list(tensors[len(up.tensors) :])
        stacks = StackedProjection(first, up.layout), StackedProjection(second, down.layout)
        return kernel.run_experts(x, ids, shares, *stacks, layer.activation)

    return run, up.tensors + down.tensors


def humming_layer(shape: Shape, weights: list[Weight]) -> tuple[Any, list[Any]]:
    """With Humming's own choices, but only for the batch sizes that are timed."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    bits = weights[0].bits
    layer = HummingLayer(
        *weights[0].codes.shape,
        {"dtype": f"uint{bits}", "group_size": shape.group_size, "has_zero_point": True},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=shape.experts,
        torch_dtype=torch.float16,
    )
    zeros = [pack_bits(w.zeros.int().T.contiguous(), bits).T for w in weights]  # type: ignore[union-attr]
    layer.cuda().load_from_tensors(
        {
            "weight": torch.stack([pack_bits(w.codes, bits) for w in weights]),
            "weight_scale": torch.stack([w.scales for w in weights]),
            "zero_point": torch.stack(zeros),
        }
    )
    layer.transform()
    ranges = get_heuristics_config(layer.humming_config, gemm_type="indexed")
    rows = [1, *(m * shape.top_k for m in BATCHES)]  # its launcher always looks up one row too
    return layer, [r for r in ranges if any(r[0] < count <= r[1] for count in rows)]


def humming(shape: Shape, weights: Weights) -> tuple[Run, list[Tensor]]:
    from humming.forward import humming_forward, may_process_input
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    layers = [humming_layer(shape, each) for each in weights]
    silu = {
        "activation_type": "binary_split",
        "activation_impl": "__fdividef(a, 1 + __expf(-a)) * b",
    }

    def run(x: Tensor, ids: Tensor, shares: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        pairs, sorted_by_size = ids.numel(), {}
        for i, (layer, ranges) in enumerate(layers):
            size = next(c["block_shape"][0] for low, high, c in ranges if low < pairs <= high)
            if size not in sorted_by_size:
                sorted_by_size[size] = moe_align_block_size(
                    ids, size, shape.experts, ignore_invalid_experts=True
                )
            if i:
                x = may_process_input(
                    layer.humming_config, x, outputs=x.new_empty(pairs, shape.inner), **silu
                )[0]
            order, expert_ids, padded = sorted_by_size[size]
            x = humming_forward(
                layer.humming_config,
                x,
                *tensors[3 * i : 3 * i + 3],
                outputs=x.new_empty(pairs, layer.shape_n),
                sorted_ids=order,
                expert_ids=expert_ids,
                num_tokens_padded=padded,
                locks=layer.locks,
                top_k=1 if i else shape.top_k,
                valid_shape_m=pairs,
                compute_config='{"gemm_type": "indexed"}',
                tuning_config=json.dumps(ranges),
            )
        y: Tensor = moe_fused_mul_sum(x.view(*ids.shape, -1), shares, topk_ids=ids)
        return y

    names = "weight", "weight_scale", "zero_point"
    return run, [getattr(layer, name).data for layer, _ in layers for name in names]


def marlin(shape: Shape, weights: Weights) -> tuple[Run, list[Tensor]]:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    from vllm_plugin import peers

    packed = [[peers.marlin(weight, torch.float16)[1] for weight in each] for each in weights]
    locks = packed[0][0][3].repeat(4)

    def run(x: Tensor, ids: Tensor, shares: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        codes, scales, zeros = (tensors[i::3] for i in range(3))
        arguments = x, *codes, None, None, *scales, shares, ids, scalar_types.uint4.id
        y: Tensor = fused_marlin_moe(
            *arguments, w1_zeros=zeros[0], w2_zeros=zeros[1], workspace=locks
        )
        return y

    return run, [torch.stack([t[i] for t in each]) for each in packed for i in range(3)]


def fp8(prepare: Callable[..., Any], _: Shape, weights: Weights, **options: bool) -> Any:
    return prepare(*(torch.stack([w.dequantize() for w in each]) for each in weights), **options)


KERNELS: dict[str, Callable[[Shape, Weights], tuple[Run, list[Tensor]]]] = {
    OURS: ours,
    ROUNDED: partial(ours, kernel=EIGHT_BIT),
    "Humming": humming,
    "Marlin": marlin,
    "FP8-block": partial(fp8, vllm_fp8.triton_experts, by_block=True),
    "FP8-tensor": partial(fp8, vllm_fp8.triton_experts, by_block=False),
    "FP8-channel": partial(fp8, vllm_fp8.cutlass_experts),
}


def routed_inputs(shape: Shape, tokens: int, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    draw: dict[str, Any] = {
        "device": "cuda",
        "generator": torch.Generator("cuda").manual_seed(seed),
    }
    top = torch.rand(tokens, shape.experts, **draw).topk(shape.top_k)
    return (
        torch.randn(tokens, shape.hidden, **draw).half(),
        top.indices.int(),
        top.values.softmax(1),
    )


def reference(weights: Weights, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    result = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[rows].float() @ weights[0][expert].dequantize().T).chunk(2, 1)
        outputs = (torch.nn.functional.silu(gate) * up) @ weights[1][expert].dequantize().T
        result[rows] += shares[rows, slots, None] * outputs
    return result


def copies_of(tensors: list[Tensor]) -> list[list[Tensor]]:
    count = -(-ROTATION_BYTES // sum(tensor.nbytes for tensor in tensors))
    return [[tensor.clone() for tensor in tensors] for _ in range(count)]


def microseconds(run: Run, copies: list[list[Tensor]], inputs: list[Any]) -> float:
    calls = [partial(run, *each, copy) for each, copy in zip(inputs, cycle(copies))]
    return separated_microseconds(calls)


def inputs_for(shape: Shape, tokens: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    return [routed_inputs(shape, tokens, seed) for seed in range(24 if tokens == 1 else 8)]


def fill_caches(kernel: str, shape: Shape, bits: int) -> None:
    single = weights_of(shape._replace(experts=1), bits)
    run, tensors = KERNELS[kernel](shape, (single[0] * shape.experts, single[1] * shape.experts))
    for tokens in BATCHES:
        run(*routed_inputs(shape, tokens), tensors)
    torch.cuda.synchronize()


def bus_bytes_per_microsecond() -> float:
    attributes = cu.CUdevice_attribute
    _, kilohertz = cu.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 0)
    _, bits = cu.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 0)
    return float(2 * kilohertz / 1e3 * bits / 8)  # two transfers a cycle


def compare(shape: Shape, bits: int, kernels: list[str]) -> None:
    weights = weights_of(shape, bits)
    inputs = [inputs_for(shape, tokens) for tokens in BATCHES]
    expected = [reference(weights, *each[0]) for each in inputs]
    times: dict[str, list[float]] = {}
    for kernel in kernels:
        try:
            run, tensors = KERNELS[kernel](shape, weights)
            results = [run(*each[0], tensors) for each in inputs]
        except Exception as error:
            if kernel in (OURS, ROUNDED):
                raise
            print(f"{kernel} failed: {error!r}"[:300])
            continue
        copies = copies_of(tensors)
        times[kernel] = [microseconds(run, copies, each) for each in inputs]
        worst = max(map(relative_error, results, expected))
        print(f"{kernel:<22}" + "".join(f"{t:9.1f}" for t in times[kernel]) + f"  {worst:.0e}")
        if kernel == OURS:
            busy = [sum(len(ids.unique()) for _, ids, _ in each) / len(each) for each in inputs]
            alone = sum(t.nbytes for t in tensors) / shape.experts / bus_bytes_per_microsecond()
            shares = [count * alone / time for count, time in zip(busy, times[OURS], strict=True)]
            print(f"{'  share of the bus':<22}" + "".join(f"{share:9.0%}" for share in shares))
    own = {name: times.pop(name) for name in (OURS, ROUNDED) if name in times}
    print("Against the best peer:")
    for name, row in own.items() if times else ():
        ratios = [min(peers) / time for time, *peers in zip(row, *times.values(), strict=True)]
        print(f"{name:<22}" + "".join(f"{r:8.2f}x" for r in ratios), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--bits", nargs="+", type=int, default=[4, 2])
    parser.add_argument("--peers", nargs="*", choices=KERNELS, default=["Humming", "Marlin"])
    args = parser.parse_args()
    entered = [OURS, *[ROUNDED] * any("FP8" in peer for peer in args.peers), *args.peers]
    cases = [
        (model, bits, [k for k in entered if k != "Marlin" or bits == 4])
        for model, bits in product(args.model, args.bits)
    ]
    with ProcessPoolExecutor(12, multiprocessing.get_context("spawn")) as pool:
        for model, bits, kernels in cases:
            for kernel in kernels:  # all compile on first use; a failure shows again below
                pool.submit(fill_caches, kernel, MODELS[model], bits)
    print(torch.cuda.get_device_name())
    for model, bits, kernels in cases:
        print(f"\n{f'{model} {bits}-bit':<22}" + "".join(f"{m:9}" for m in BATCHES) + "  error")
        compare(MODELS[model], bits, kernels)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()

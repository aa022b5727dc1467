"""The grouped kernel beside cuBLAS fp16, on one Mixtral-8x7B layer's two products.

    python benchmarks/gpu_experts.py

Both run in CUDA graphs over the same random routings. cuBLAS is given every advantage: it runs
only the routed experts, on inputs that are already sorted, and its results are not put back.
"""

from functools import partial

import torch
from gpu_timing import graph_microseconds, relative_error
from torch import Tensor

from quantdock.kernels.cuda import KERNEL
from quantdock.weight.synthetic import random_weight

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 8, 2, 4096, 14336
BATCHES = (1, 16, 64, 256, 2048)
ROUTINGS = 8


def routed_only(inputs: list[Tensor], dense: list[Tensor]) -> list[Tensor]:
    return [x @ weight.T for x, weight in zip(inputs, dense, strict=True) if len(x)]


def measure(bits: int, outputs: int, inputs: int, per_slot: bool) -> Tensor:
    """For each batch size: our microseconds, cuBLAS's, and our error."""
    weights = [random_weight(outputs, inputs, bits, seed=e, device="cuda") for e in range(EXPERTS)]
    packed = [KERNEL.pack(weight, torch.float16) for weight in weights]
    stacked = [torch.stack(parts) for parts in zip(*packed, strict=True)]
    dense = [weight.dequantize(torch.float16) for weight in weights]
    figures = []
    for tokens in BATCHES:
        ours, theirs = [], []
        for _ in range(ROUTINGS):
            experts = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices.int()
            experts = experts.view(-1, 1) if per_slot else experts
            x = torch.randn(len(experts), inputs, dtype=torch.float16, device="cuda")
            ours.append(partial(KERNEL.multiply_routed, x, experts, stacked, weights[0].layout))
            by_expert = [x[(experts == e).any(1)] for e in range(EXPERTS)]
            theirs.append(partial(routed_only, by_expert, dense))
        result = ours[-1]().flatten(0, 1)[experts.flatten().argsort(stable=True)]
        error = relative_error(result.float(), torch.cat(theirs[-1]()).float())
        figures.append([graph_microseconds(ours), graph_microseconds(theirs), error])
    return torch.tensor(figures)


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}\nbits tokens  quantdock     cuBLAS  speed-up  error")
    for bits in 4, 3, 2:
        up = measure(bits, 2 * INTERMEDIATE, HIDDEN, per_slot=False)
        down = measure(bits, HIDDEN, INTERMEDIATE, per_slot=True)
        for tokens, (ours, theirs, _), error in zip(
            BATCHES, up + down, up.maximum(down)[:, 2], strict=True
        ):
            print(
                f"{bits:4} {tokens:6} {ours:7.1f} us {theirs:7.1f} us",
                f"{theirs / ours:8.2f}x  {error:.0e}",
            )


if __name__ == "__main__":
    main()

"""Gradient descent on the difference between a quantized block's output and the original's."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from quantdock.quantize.methods.task import Task
from quantdock.quantize.rounding.grid import split_groups, storable
from quantdock.quantize.rounding.hessian import allowing_tf32
from quantdock.weight import Weight

_PROBE_WINDOWS = 2  # decide which epoch's state is kept
_TUNING_LR = 2e-3  # at 4 bits; it doubles with each bit less, as the steps do


def train(
    task: Task,
    targets: list[list[Tensor]],
    parameters: list[tuple[list[Tensor], float]],
    build: Callable[[], dict[str, Tensor]],
    epochs: float,
    as_in_paper: bool = False,
) -> None:
    """Leave the parameters, given with their learning rates, in the best finite state seen.

    Each of ``targets`` adds a term to the loss.
    """
    if not epochs:
        return
    every = [tensor for tensors, _ in parameters for tensor in tensors]
    groups = [{"params": tensors, "lr": rate} for tensors, rate in parameters if tensors]
    optimizer = torch.optim.Adam(groups, eps=1e-12)
    windows = len(task.quantized)
    steps, decay = math.ceil(epochs * windows), not as_in_paper
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - decay * step / steps)

    def loss_of(window: int, tensors: dict[str, Tensor]) -> Tensor:
        output = task.block(task.quantized[window], tensors)
        total = output.new_zeros(())
        for target in (each[window].to(output.device) for each in targets):
            errors = (output - target).square().mean(-1)
            if not as_in_paper:  # each token's error against its own length, as the next norm will
                errors = errors / target.square().mean(-1).clamp(min=1e-20)
            total = total + errors.mean()
        return total

    def probe() -> float:
        tensors = build()
        loss = sum(float(loss_of(i, tensors)) for i in range(windows)[-_PROBE_WINDOWS:])
        return loss if math.isfinite(loss) else math.inf

    # The backward passes of a GPU's fused attention are not repeatable bit for bit.
    on_cpu = task.block.device.type == "cpu"
    attention = [SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * on_cpu]
    with allowing_tf32(), sdpa_kernel(attention):
        least, best = probe(), [tensor.clone() for tensor in every]
        for tensor in every:
            tensor.requires_grad_()
        for done in range(0, steps, windows):
            for window in range(min(windows, steps - done)):
                optimizer.zero_grad()
                with torch.enable_grad():
                    loss_of(window, build()).backward()
                sums = [tensor.grad.sum() for tensor in every if tensor.grad is not None]
                if not torch.stack(sums).isfinite().all():
                    optimizer.zero_grad()  # Adam passes over what has no gradient
                optimizer.step()
                schedule.step()
            if (loss := probe()) < least:
                least, best = loss, [tensor.clone() for tensor in every]
    for tensor, value in zip(every, best, strict=True):
        tensor.requires_grad_(False).copy_(value)
        tensor.grad = None


def tune(task: Task, weights: dict[str, Weight], targets: list[list[Tensor]]) -> dict[str, Weight]:
    """With the codes held, train each group's clipping range and the norms' channel scales."""
    block, offsets = task.block, task.block.anatomy.norms
    if not task.recipe.tuning_epochs:
        return weights
    decoded = {
        layer: split_groups(w.decode(), w.columns if w.layout.has_trellis else w.group_size)
        for layer, w in weights.items()
    }
    ranges = {layer: torch.zeros_like(groups[..., :1]) for layer, groups in decoded.items()}
    norms = {name: block.weight(name) + offset for name, offset in offsets.items()}
    gains = {name: torch.zeros_like(norm) for name, norm in norms.items()}

    def tuned_norms() -> dict[str, Tensor]:
        return {f"{n}.weight": norm * gains[n].exp() - offsets[n] for n, norm in norms.items()}

    def build() -> dict[str, Tensor]:
        tensors = tuned_norms()
        for layer, weight in weights.items():
            matrix = (decoded[layer] * ranges[layer].exp()).flatten(1)[:, : weight.columns]
            if weight.rotation is not None:
                matrix = weight.rotation.to_input_basis(matrix)
            tensors[f"{layer}.weight"] = matrix
        return tensors

    coarseness = 2.0 ** (4 - min(weight.bits for weight in weights.values()))
    parameters = [([*ranges.values(), *gains.values()], _TUNING_LR * coarseness)]
    train(task, targets, parameters, build, task.recipe.tuning_epochs)
    block.assign(tuned_norms())
    return {
        layer: replace(weight, scales=storable(weight.scales * ranges[layer][..., 0].exp()).half())
        for layer, weight in weights.items()
    }

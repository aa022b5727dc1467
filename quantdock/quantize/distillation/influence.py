"""How the model's predictions depend on each layer's outputs, for `rounding.rows`."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from quantdock.errors import first_line
from quantdock.quantize.distillation.student import checkpointed
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import run_on
from quantdock.quantize.model.whole import (
    batches,
    differentiating,
    loaded_block_bytes,
    room_on,
    whole_model,
)
from quantdock.quantize.sizing.sensitivity import drawn_gradient

logger = logging.getLogger("quantdock")

_WIDEST = 768  # outputs whose correlations are kept together: more would outgrow the weights


def output_moments(
    model: StreamedModel,
    layers: Iterable[str],
    windows: Tensor,
    seed: int,
    advance: Callable[[int], None],
) -> dict[str, list[Tensor]]:
    """For each layer that a gradient reaches, the blocks on the diagonal of its second moment."""
    moments: dict[str, list[Tensor]] = {}
    modules = {path: model.module.get_submodule(path) for path in layers}
    size = 4 * _WIDEST * sum(len(module.get_parameter("weight")) for module in modules.values())
    try:
        with whole_model(model), ExitStack() as stack:
            weights = len(model.blocks) * loaded_block_bytes(model)
            is_roomy = 2 * size + weights < room_on(model.device) // 2
            add = partial(_add, moments, model.device if is_roomy else torch.device("cpu"))
            for block in model.blocks.values():
                stack.enter_context(patch.object(block, "forward", partial(checkpointed, block)))
            for path, module in modules.items():
                stack.enter_context(module.register_forward_hook(partial(_tap, partial(add, path))))
            for number, batch in enumerate(batches(model, windows)):
                with differentiating():
                    logits = run_on(model, batch)
                    logits.backward(drawn_gradient(logits.data.float(), model, seed + number))
                advance(len(batch))
    except RuntimeError as error:  # out of memory, or a step with no gradient
        logger.warning("Rounding without the model's gradient: %s", first_line(error))
        return {}
    return {
        path: [block.cpu() for block in blocks]
        for path, blocks in moments.items()
        if all(block.isfinite().all() for block in blocks)
    }


def _tap(receive: Callable[[Tensor], None], _layer: object, _args: object, y: Tensor) -> Tensor:
    y = y if y.requires_grad else y.detach().requires_grad_().clone()
    y.register_hook(receive)
    return y


def _add(moments: dict[str, list[Tensor]], store: torch.device, path: str, rows: Tensor) -> None:
    rows = rows.flatten(0, -2).float()
    rows = rows * rows.norm(dim=1, keepdim=True).clamp(min=1e-20).rsqrt()  # or a few tokens decide
    parts = rows.T.tensor_split(-(-rows.shape[1] // _WIDEST))
    if path not in moments:
        moments[path] = [torch.zeros(len(part), len(part), device=store) for part in parts]
    for total, part in zip(moments[path], parts, strict=True):
        total += (part @ part.T).to(store)

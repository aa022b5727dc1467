"""What rounding each matrix to each width costs, in KL divergence from the original model.

To second order, a change ``d`` in a layer's output costs ``(g . d)^2 / 2``, where ``g`` is the
gradient there of the log-probability of a token drawn from the model itself. So one backward pass
prices every layer, and each is really rounded at each width to find ``d``.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from quantdock.errors import QuantdockError
from quantdock.quantize.model.anatomy import Stage
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import run_on
from quantdock.quantize.model.survey import Survey
from quantdock.quantize.model.whole import differentiating
from quantdock.quantize.rounding.channel_scales import balanced_scale
from quantdock.quantize.rounding.folds import per_column
from quantdock.quantize.rounding.grid import Precision
from quantdock.quantize.rounding.hessian import (
    allowing_tf32,
    energy,
    floored,
    hessian_of,
    moment_of,
    tied_hessian,
)
from quantdock.quantize.rounding.matrix import CLIPPING_POWER, Rounding
from quantdock.quantize.rounding.vocabulary import round_rows
from quantdock.quantize.sizing.allocation import Allocation, Matrix
from quantdock.quantize.sizing.recomputation import recomputed

TOKENS, LONGEST_WINDOW = 4096, 256
_TRIED_EXPERTS = 8  # of a block; the others cost in proportion to their inputs and gradients
_TRIED_ROWS, _TRIED_TOKENS = 256, 4096  # of a block's layer, and of the head
_TOKENS_AT_ONCE = 256

_Rounder = Callable[[Tensor, Precision], Tensor]
_Receiver = Callable[[Tensor, Tensor, Tensor], None]  # a layer's weight, input and output gradient


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, receive: _Receiver) -> Tensor:
        ctx.save_for_backward(weight, x)
        ctx.receive = receive
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ctx.receive(*ctx.saved_tensors, gradient.flatten(0, -2))
        return gradient, None, None, None


class Sensitivity:
    """``costs`` holds those that a stopped run has measured, and ``save`` is called as it grows."""

    def __init__(
        self,
        model: StreamedModel,
        survey: Survey,
        allocation: Allocation,
        costs: dict[str, list[float]],
        save: Callable[[], None],
    ) -> None:
        self._model, self._allocation, self._stages = model, allocation, survey.stages()
        self._survey, self._costs, self._save = survey, costs, save
        self._open = {m.path: m for m in allocation.matrices if len(m.choices) > 1}
        self._block: str | None = None
        self._pending: dict[str, Tensor] = {}  # the costs in that block
        self._masses: dict[str, float] = defaultdict(float)
        self._of_tied_head: Tensor | None = None
        self._head_cost: Tensor | float = 0.0
        self._tokens = 1
        # A trellis lowers every width's error alike, and its search would take most of the time.
        self._trial_recipe = allocation.recipe.model_copy(update={"codebook": None})

    def measure(self, windows: Tensor, scratch: Path | None) -> None:
        model, recipe = self._model, self._allocation.recipe
        with ExitStack() as stack:
            spill = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
            stack.enter_context(model.loaded(None))
            for name in self._survey.blocks:
                forward = partial(recomputed, model, name, spill, model.blocks[name].forward)
                stack.enter_context(patch.object(model.blocks[name], "forward", forward))
            for path in {*self._open, *self._survey.embeddings, *filter(None, [self._survey.head])}:
                tap = partial(self._tap, path)
                stack.enter_context(model.module.get_submodule(path).register_forward_hook(tap))
            # The backward passes of a GPU's fused attention are not repeatable bit for bit.
            fused = [SDPBackend.FLASH_ATTENTION] * (model.device.type == "cpu")
            with allowing_tf32(), sdpa_kernel([SDPBackend.MATH, *fused]), differentiating():
                output = run_on(model, windows)
                self._tokens = output.shape[:-1].numel()
                output.backward(drawn_gradient(output.data, model, recipe.seed))
        self._enter(None)
        for path, matrix in self._open.items():
            self._costs.setdefault(path, [0.0] * len(matrix.choices))

    def _tap(self, path: str, layer: Any, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
        if not y.requires_grad:
            y = y.detach().requires_grad_().clone()
        tapped: Tensor = _Tap.apply(y, args[0], layer.weight, partial(self._receive, path))
        return tapped

    def _receive(self, path: str, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        tied = self._allocation.tied
        if path == self._survey.head and tied in self._open:
            return self._receive_tied_head(self._open[tied], weight, x.flatten(0, -2), gradient)
        if path not in self._open or path in self._costs:
            return None
        self._enter(self._model.block_of(path))
        matrix = self._open[path]
        if path in self._survey.embeddings:
            cost = self._of_embedding(matrix, weight, x.flatten(), gradient)
        elif self._stands_back(matrix, x := x.flatten(0, -2), gradient):
            return None
        else:
            cost = self._of_layer(matrix, weight, x, gradient, self._rounder(path, x))
        self._pending[path] = self._pending.get(path, 0) + cost
        return None

    def _precisions(self, matrix: Matrix) -> list[Precision]:
        return [self._allocation.precision(matrix, each) for each in matrix.choices if each]

    def _of_layer(
        self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor, rounded: _Rounder
    ) -> Tensor:
        """The rows that matter most are tried, and the others cost in proportion."""
        masses = weight.new_zeros(len(weight))
        for rows, g in zip(x.split(_TOKENS_AT_ONCE), gradient.split(_TOKENS_AT_ONCE), strict=True):
            masses += rows.square().sum(1) @ g.square()
        masses *= weight.square().sum(1)
        most = _TRIED_ROWS if matrix.path in self._stages else _TRIED_TOKENS
        covered, chosen = masses.topk(min(most, len(masses)))
        weight, gradient = weight[chosen], gradient[:, chosen]
        trials = (rounded(weight, precision) - weight for precision in self._precisions(matrix))
        costs = torch.stack([(gradient @ missed * x).sum(1).square().sum() for missed in trials])
        return costs * masses.sum() / covered.sum().clamp(min=1e-30)

    def _receive_tied_head(
        self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor
    ) -> None:
        self._of_tied_head = tied_hessian(moment_of([x], x.shape[1], x.device))
        if matrix.path not in self._costs:
            rounded = partial(self._rounded_rows, self._of_tied_head)
            self._head_cost = self._of_layer(matrix, weight, x, gradient, rounded)

    def _of_embedding(
        self, matrix: Matrix, weight: Tensor, tokens: Tensor, gradient: Tensor
    ) -> Tensor:
        embedding = self._model.module.get_submodule(matrix.path)
        present, places = tokens.unique(return_inverse=True)
        rows, is_tied = weight[present], matrix.path == self._allocation.tied
        # Some embeddings scale what they look up.
        scale = embedding.forward(present[None]).norm() / rows.norm().clamp(min=1e-20)
        rounded = partial(self._rounded_rows, self._of_tied_head if is_tied else None)
        trials = (rounded(rows, precision) - rows for precision in self._precisions(matrix))
        costs = torch.stack([(each[places] * gradient).sum(1).square().sum() for each in trials])
        return costs * scale**2 + (self._head_cost if is_tied else 0)

    def _rounded_rows(self, hessian: Tensor | None, rows: Tensor, precision: Precision) -> Tensor:
        return round_rows(rows, precision, self._trial_recipe, hessian, sweeps=0).dequantize()

    def _stands_back(self, matrix: Matrix, x: Tensor, gradient: Tensor) -> bool:
        """Whether enough of the experts beside this layer have been tried."""
        stage = self._stages.get(matrix.path)
        if stage is None or not stage.experts:
            return False
        self._masses[matrix.path] += float(x.square().sum(1) @ gradient.square().sum(1))
        tried = sum(self._open[path].unit == matrix.unit for path in self._pending)
        return tried >= _TRIED_EXPERTS * len(stage.layers) // len(stage.inputs)

    def _rounder(self, path: str, x: Tensor) -> _Rounder:
        """As the method would round a layer if the rest of the model stayed dense."""
        if self._allocation.recipe.method == "rtn":
            return partial(self._rounded_rows, None)
        unit_rows = x * x.square().mean(1, keepdim=True).clamp(min=1e-20).rsqrt()
        hessian = hessian_of(moment_of([unit_rows], x.shape[1], x.device))
        if path not in self._stages:
            return partial(self._rounded_rows, hessian)
        return partial(self._rounded, self._stages[path], hessian, floored(energy(x)))

    def _rounded(
        self, stage: Stage, hessian: Tensor, energies: Tensor, weight: Tensor, precision: Precision
    ) -> Tensor:
        rounding = Rounding(precision, self._trial_recipe, [weight], energies)
        scale = torch.ones_like(weight[0])
        if stage.fold:
            power = CLIPPING_POWER[precision.bits]
            scale = balanced_scale([weight], energies, precision.group_size, power, stage.fold)
            scale = per_column(scale, stage.fold)
        solved = rounding.solve(hessian / scale / scale[:, None], [weight * scale], 0)
        return solved.dequantize() / scale

    def _enter(self, block: str | None) -> None:
        """Record what is pending once the backward pass has left its block."""
        if block == self._block and block is not None:
            return
        tried, whole = defaultdict[str, float](float), defaultdict[str, float](float)
        for path, mass in self._masses.items():
            whole[self._open[path].unit] += mass
            tried[self._open[path].unit] += mass * (path in self._pending)
        for path in {*self._pending, *self._masses}:
            matrix = self._open[path]
            found = self._pending.get(path, torch.zeros(len(self._precisions(matrix))))
            if not found.isfinite().all():
                raise QuantdockError(
                    f"the model's gradient at {matrix.name} is NaN or infinite, so no widths can "
                    "be chosen: give --bits 2, 3, 4 or 8"
                )
            share = whole[matrix.unit] / tried[matrix.unit] if tried[matrix.unit] else 1.0
            costs = iter((found * share / (2 * self._tokens)).tolist())
            self._costs[path] = [next(costs) if each else 0.0 for each in matrix.choices]
        if self._pending:
            self._save()
        self._block, self._pending, self._masses = block, {}, defaultdict(float)


def drawn_gradient(output: Tensor, model: StreamedModel, seed: int) -> Tensor:
    """Of the log-probability of a drawn class. An embedder's output counts as a Gaussian's mean."""
    generator = torch.Generator().manual_seed(seed)
    if model.module.base_model is model.module or output.shape[-1] == 1:
        noise = torch.randn(output.shape, generator=generator).to(output.device)
        return noise / output.norm(dim=-1, keepdim=True).mean()
    for logits in output.view(-1, output.shape[-1]).split(_TOKENS_AT_ONCE):  # in place: it is large
        logits.copy_(logits.softmax(-1))
        uniform = torch.rand(len(logits), 1, generator=generator).to(logits.device)
        drawn = torch.searchsorted(logits.cumsum(-1), uniform).clamp(max=logits.shape[1] - 1)
        logits.scatter_add_(1, drawn, -torch.ones_like(uniform))
    return output

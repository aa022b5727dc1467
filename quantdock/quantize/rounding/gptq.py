"""Rounding with error feedback: minimise ``(W - Q) H (W - Q)^T`` over a grid, row by row.

H is the second moment of the layer's input. The first sweep is GPTQ's, in activation order but on
fixed groups, so that the file needs no ``g_idx``. Later sweeps are coordinate descent.
"""

from dataclasses import replace

import torch
from torch import Tensor

from quantdock.quantize.rounding.grid import Grid, nearest_level, storable

_PANEL = 32  # columns rounded between two matrix products


class Rounder:
    """Factors one positive definite H, for all the layers that read the same input."""

    def __init__(self, hessian: Tensor):
        self.hessian = hessian
        self.order = hessian.diagonal().argsort(stable=True)  # swept from the end
        self.restore = self.order.argsort()
        ordered = hessian[self.order][:, self.order]
        factor = torch.linalg.cholesky(ordered)
        # What a unit error in each column costs once the columns after it have made up for it.
        self.importance = factor.diagonal().square()[self.restore]
        self._feedback = (factor / factor.diagonal()).T.contiguous().fill_diagonal_(0)
        self._descent = (ordered / ordered.diagonal()[:, None]).fill_diagonal_(0)

    def round(self, weight: Tensor, grid: Grid, sweeps: int) -> tuple[Grid, Tensor]:
        """The refitted grid and the levels."""
        levels = self._sweep(weight, torch.zeros_like(weight), grid, self._feedback)
        for _ in range(sweeps):
            grid = self._refit_scales(weight, levels, grid)
            levels = self._sweep(weight, weight - grid.values(levels), grid, self._descent)
        return self._refit_scales(weight, levels, grid), levels

    def _sweep(self, weight: Tensor, error: Tensor, grid: Grid, coupling: Tensor) -> Tensor:
        """Round each column k to the level nearest ``weight[k] + coupling[k] @ error``."""
        weight, error = weight.T[self.order].contiguous(), error.T[self.order].contiguous()
        scales = grid.scales.T.contiguous().unbind()
        zeros = None if grid.zeros is None else grid.zeros.T.contiguous().unbind()
        groups = (self.order // grid.group_size).tolist()
        levels = []
        for stop in range(len(weight), 0, -_PANEL):
            panel = slice(max(0, stop - _PANEL), stop)
            near, near_error = coupling[panel, panel], error[panel]
            far = torch.addmm(weight[panel], coupling[panel], error)
            far.addmm_(near, near_error, alpha=-1)
            columns = zip(far, near, weight[panel], near_error, groups[panel], strict=True)
            for_product = near_error.T
            for base, pull, original, missed, group in reversed(list(columns)):
                wanted = torch.addmv(base, for_product, pull).div_(scales[group])
                level = nearest_level(wanted, grid.bits, zeros[group] if zeros else None)
                torch.addcmul(original, level, scales[group], value=-1, out=missed)
                levels.append(level)
        return torch.stack(levels[::-1])[self.restore].T.contiguous()

    def _refit_scales(self, weight: Tensor, levels: Tensor, grid: Grid) -> Grid:
        """With the levels held, move each group's scale in turn to its least-squares value."""
        error, scales = weight - grid.values(levels), grid.scales.clone()
        for group, start in enumerate(range(0, weight.shape[1], grid.group_size)):
            span = slice(start, start + grid.group_size)
            own, old = levels[:, span], scales[:, group]
            slope = (error @ self.hessian[span].T * own).sum(1)
            curvature = (own @ self.hessian[span, span] * own).sum(1).clamp(min=1e-30)
            new = storable((old + slope / curvature).clamp(old / 2, old * 2))
            error[:, span] -= own * (new - old)[:, None]
            scales[:, group] = new
        return replace(grid, scales=scales)

"""Quantizing the embedding and the head, which have a row for each token of the vocabulary."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.grid import Precision
from quantdock.quantize.rounding.hessian import (
    allowing_tf32,
    correction,
    hessian_of,
    moment_of,
)
from quantdock.quantize.rounding.matrix import (
    affine_rounding,
    rotated_rounding,
    round_to_nearest,
    solve,
)
from quantdock.weight import Weight

_ELEMENTS_AT_ONCE = 1 << 25


def round_rows(
    matrix: Tensor,
    precision: Precision,
    recipe: Recipe,
    hessian: Tensor | None = None,
    sweeps: int = 1,
) -> Weight:
    """``hessian`` is of the head's input. An embedding has none: all its errors count alike."""
    chunks = matrix.split(max(1, _ELEMENTS_AT_ONCE // matrix.shape[1]))
    if recipe.method == "rtn":
        return _joined([round_to_nearest(rows, precision, recipe.symmetric) for rows in chunks])
    if hessian is None:
        hessian = torch.eye(matrix.shape[1], device=matrix.device)
    rounding = affine_rounding(precision, recipe)
    if recipe.method == "rotorquant":
        rounding = rotated_rounding(precision, recipe, [matrix], hessian.diagonal())
    return _joined([solve(hessian, {0: rows}, {0: rounding}, sweeps)[0] for rows in chunks])


def _joined(parts: list[Weight]) -> Weight:
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )


def fit_head(
    matrix: Tensor,
    precision: Precision,
    recipe: Recipe,
    original: list[Tensor],
    quantized: list[Tensor],
) -> Weight:
    """On the quantized model's final states, to give the original's logits."""
    if not quantized:
        return round_rows(matrix, precision, recipe)
    moment = moment_of(quantized, matrix.shape[1], matrix.device)
    cross = matrix.new_zeros(matrix.shape[1], matrix.shape[1])
    with allowing_tf32():
        for pair in zip(original, quantized, strict=True):
            wanted, x = (each.flatten(0, -2).to(matrix.device) for each in pair)
            cross.addmm_((wanted - x).T, x)
    target = torch.addmm(matrix, matrix, correction(moment, cross))
    return round_rows(target, precision, recipe, hessian_of(moment))

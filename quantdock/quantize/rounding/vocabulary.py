"""Quantizing the embedding and the head, which have a row for each token of the vocabulary."""

import torch
from torch import Tensor

from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.grid import Precision, round_to_nearest
from quantdock.quantize.rounding.hessian import (
    allowing_tf32,
    correction,
    hessian_of,
    moment_of,
)
from quantdock.quantize.rounding.matrix import Rounding
from quantdock.weight import Weight
from quantdock.weight.sharding import join_outputs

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
        return join_outputs([round_to_nearest(r, precision, recipe.symmetric) for r in chunks])[0]
    if hessian is None:
        hessian = torch.eye(matrix.shape[1], device=matrix.device)
    rounding = Rounding(precision, recipe, [matrix], hessian.diagonal())
    return join_outputs([rounding.solve(hessian, [rows], sweeps) for rows in chunks])[0]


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

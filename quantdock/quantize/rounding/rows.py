"""Error feedback between a matrix's rows, as GPTQ's is between its columns.

The rest of the model feels some mixtures of a layer's outputs far more than others. To second order
an error E costs ``trace(E^T G E H)``, where G is the second moment of the outputs' gradient (Tseng,
Sun and De Sa, 2025). So rows are rounded in turns, and later ones make up for the earlier.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantdock.quantize.rounding.hessian import damped
from quantdock.weight import Weight
from quantdock.weight.sharding import join_outputs, select_outputs

_TURNS = 6
_DAMPING = 0.2


def round_in_turns(
    rows: Tensor, moments: Sequence[Tensor], rounded: Callable[[Tensor], Weight]
) -> Weight:
    """``moments`` are the blocks on G's diagonal."""
    sizes = list(map(len, moments))
    plans = [_plan(*each) for each in zip(rows.split(sizes), moments, strict=True)]
    turns, errors, parts = torch.cat([turn for turn, _ in plans]), torch.zeros_like(rows), []
    for turn in turns.unique():
        owed = [
            feedback @ own for (_, feedback), own in zip(plans, errors.split(sizes), strict=True)
        ]
        chosen = turns == turn
        parts.append(rounded((rows + torch.cat(owed))[chosen]))
        errors[chosen] = rows[chosen] - parts[-1].decode()
    (joined,) = join_outputs(parts)
    return select_outputs(joined, turns.argsort(stable=True).argsort())


def _plan(rows: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's turn, and what it takes on of each row's error. The costliest rows go first."""
    moment = moment.to(rows.device)
    order = (moment.diagonal() * rows.square().sum(1)).argsort(stable=True)  # rounded from the end
    factor = torch.linalg.cholesky(damped(moment, _DAMPING)[order][:, order])
    turns = torch.arange(len(rows), device=rows.device).flip(0) * _TURNS // len(rows)
    within = factor * (turns == turns[:, None])
    feedback = torch.linalg.solve_triangular(within.T, factor.T, upper=True)
    places = order.argsort()
    return turns[places], feedback[places][:, places]

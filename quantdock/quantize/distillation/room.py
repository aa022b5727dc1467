"""How a student fits in memory, from its shapes alone."""

from typing import NamedTuple

from quantdock.errors import QuantdockError
from quantdock.memory import size_text
from quantdock.quantize.distillation import ranks
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.whole import quick_dtype, room_on

_STEP_TOKENS = 8192
_FEWEST_STEPS = 256  # a short run takes smaller batches
_SMALLER_BATCHES = 1, 2, 4  # that are worth trying, for the codes to move
_BYTES_A_SCALE = 24  # itself, its zero point, its change, its gradient and Adam's two moments
_SCRATCH_BYTES = 1 << 30


class NoRoom(QuantdockError):
    pass


class Fit(NamedTuple):
    is_roomy: bool  # there are two bytes for each weight
    batch: int  # windows in a step, on each rank
    has_room_for_graph: bool = False  # which keeps activations of its own


def fit(model: StreamedModel, tokens: int, length: int, bits: float, group_size: int) -> Fit:
    room = ranks.least(room_on(model.device), model.device)
    tokens = min(_STEP_TOKENS, tokens // _FEWEST_STEPS) // ranks.count()
    choices = [Fit(True, max(1, tokens // part // length)) for part in _SMALLER_BATCHES]
    choices += [Fit(False, max(1, tokens // length >> halving)) for halving in range(12)]
    for choice in choices:
        held = 16 if choice.is_roomy else bits
        if (needed := _bytes(model, held, group_size, choice.batch * length)) <= room:
            twice = _bytes(model, held, group_size, 2 * choice.batch * length)
            return choice._replace(has_room_for_graph=twice <= room // 2)
    raise NoRoom(
        f"distilling this model takes about {size_text(needed)}, and {model.device} has "
        f"{size_text(room)} free"
    )


def _bytes(model: StreamedModel, bits: float, group_size: int, tokens: int) -> int:
    size, widest = quick_dtype(model.device).itemsize, model.widest_input
    blocks = [sum(p.numel() for p in each.parameters()) for each in model.blocks.values()]
    outside = sum(p.numel() for p in model.module.parameters()) - sum(blocks)
    each = bits / 8 + _BYTES_A_SCALE / (group_size if group_size > 0 else widest)
    weights = sum(blocks) * each + (outside + 4 * max(blocks)) * size
    inputs = len(blocks) * getattr(model.config, "hidden_size", widest)
    logits = 5 if getattr(model.config, "final_logit_softcapping", None) else 2
    activations = tokens * size * (inputs + logits * model.config.vocab_size + 12 * widest)
    return int(weights + activations) + _SCRATCH_BYTES

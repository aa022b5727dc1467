"""What a model does with text: which blocks run, what is in them, and which embeddings it reads."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.errors import QuantdockError, first_line, warn
from quantdock.quantize.model import tracing
from quantdock.quantize.model.anatomy import Anatomy, Stage
from quantdock.quantize.model.block import Block
from quantdock.quantize.model.fold_search import FoldFinder, heads_around
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import Call, Streams
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.rounding.folds import QueryKey

_PROBE_TOKENS = 16
_ORDINARY_TOKENS = 4096  # tokenizers keep their special ones first or last


@dataclass(frozen=True)
class Survey:
    """Names are the model's own. A tower does not run on text, so none of it is here."""

    blocks: dict[str, Block]  # in the order in which they first run
    embeddings: tuple[str, ...] = ()  # that token ids index
    head: str | None = None  # the layer that gives a logit for each token of the vocabulary
    reads_text: bool = True

    def stages(self) -> dict[str, Stage]:
        """Of each layer to quantize."""
        return {
            f"{name}.{layer}": stage
            for name, block in self.blocks.items()
            for stage in block.anatomy.stages
            for layer in stage.layers
        }


def survey(
    model: StreamedModel, recipe: Recipe, advance: Callable[[], None] = lambda: None
) -> Survey:
    try:
        return _probe(model, recipe, advance)
    except (QuantdockError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model that needs images or sound can fail in any way
        reason = f"{type(model.module).__name__} does not run on text alone ({first_line(error)})"
        if recipe.method != "rtn" or recipe.has_budget:
            raise QuantdockError(
                f"{model.folder}: {reason}, so it can be neither calibrated nor measured: "
                "use --method rtn with --bits 2, 3, 4 or 8"
            ) from error
    warn(f"{reason}: rounding all its blocks, unchecked")
    blocks = {}
    for index, (name, module) in enumerate(model.blocks.items()):
        layers = [n for n, layer in module.named_modules() if tracing.is_worth_packing(n, layer)]
        blocks[name] = Block(model, name, index, Anatomy(tuple(Stage((n,)) for n in layers)))
    return Survey(blocks, reads_text=False)


def _probe(model: StreamedModel, recipe: Recipe, advance: Callable[[], None]) -> Survey:
    highest = min(model.config.vocab_size, _ORDINARY_TOKENS)
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(highest // 4, highest, (1, _PROBE_TOKENS), generator=seeded)
    blocks: dict[str, Block] = {}
    embeddings: dict[str, None] = {}

    def looked_up(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        # Some models first put padding in place of the ids that stand for images.
        if args and args[0].shape == tokens.shape and (args[0].cpu() == tokens).sum() > 8:
            embeddings[name] = None

    head = head_of(model)
    with ExitStack() as stack, Streams(model, model.device, head) as streams:
        for name, module in model.module.named_modules():
            if isinstance(module, nn.Embedding) and model.block_of(name) is None:
                stack.enter_context(module.register_forward_pre_hook(partial(looked_up, name)))
        streams.start(tokens)
        while name := streams.block:
            block = Block(model, name, len(blocks))
            with model.loaded(name):
                if name not in blocks:
                    blocks[name] = replace(block, anatomy=_anatomy(block, streams.calls[0], recipe))
                    advance()
                block.answer(streams.calls[0])
            streams.advance()
        head = head if streams.calls else None
    _refuse_shared_tensors(model, blocks)
    return Survey(blocks, tuple(embeddings), head)


def head_of(model: StreamedModel) -> str | None:
    head: Any = model.module.get_output_embeddings()
    names = (name for name, module in model.module.named_modules() if module is head)
    return next(names) if isinstance(head, nn.Linear) else None


def _anatomy(block: Block, call: Call, recipe: Recipe) -> Anatomy:
    events, output = tracing.trace(block, call)
    groups, norms = tracing.sharing_inputs(events), tracing.norm_offsets(events)
    # A layer that only images reach may read a norm too, and the proof would not notice.
    can_prove = recipe.folds_scales and not tracing.has_unseen_layers(block, events)
    finder = FoldFinder(block, call, events, groups, norms) if can_prove else None
    stages: list[Stage] = []
    for group in groups:
        plain = list(tracing.stages_of(block, group, events, output))
        folds = finder.find(group) if finder else [None] * len(plain)
        stages += [replace(stage, fold=fold) for stage, fold in zip(plain, folds, strict=True)]
    pair = None
    if stages and len(stages[0].layers) == 3:
        query, key, _ = stages[0].layers
        pair = QueryKey(query, key, heads_around(block, query)[1])
        sizes = len(block.weight(query)), len(block.weight(key)), pair.head_dim, 2
        divide = not any(size % part for size, part in pairwise(sizes))
        if finder and recipe.initialization == "paper" and divide:
            pair = finder.with_key_fold(pair)
    return Anatomy(tuple(stages), norms, pair)


def _refuse_shared_tensors(model: StreamedModel, blocks: dict[str, Block]) -> None:
    owners: dict[Any, str] = {}
    for name in (name for block in (None, *blocks) for name in model.names_in(block)):
        other = owners.setdefault(model.sources[name], name)
        if other != name and model.block_of(name):
            raise QuantdockError(
                f"{model.folder}: {name} is tied to {other}, so neither can be quantized alone"
            )

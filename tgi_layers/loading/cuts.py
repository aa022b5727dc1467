"""TGI's cuts, as ranges for the core's sharding. Nothing here imports TGI."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from quantdock.errors import QuantdockError
from quantdock.weight import Weight
from quantdock.weight.sharding import cut_inputs, select_outputs


@dataclass(frozen=True)
class Rank:
    index: int
    count: int

    def share(self, layer: str, size: int, what: str) -> range:
        if size % self.count:
            raise QuantdockError(
                f"{layer}: {size} {what} do not divide among {self.count} shards: "
                "choose another --num-shard"
            )
        step = size // self.count
        return range(self.index * step, (self.index + 1) * step)

    def columns(self, layer: str, weight: Weight, blocks: int | Sequence[int] = 1) -> Weight:
        """This rank's outputs from each block of a fused layer: so many, or in such proportions."""
        proportions = [1] * blocks if isinstance(blocks, int) else blocks
        unit, left_over = divmod(weight.out_features, sum(proportions))
        if left_over:
            raise QuantdockError(
                f"{layer}: {weight.out_features} outputs do not split as {list(proportions)}, "
                "which config.json asks for: check that it belongs to these weights"
            )
        if self.count == 1:
            return weight
        outputs = torch.arange(weight.out_features, device=weight.codes.device)
        kept = []
        for block in outputs.split([unit * proportion for proportion in proportions]):
            share = self.share(layer, len(block), "outputs")
            kept.append(block[share.start : share.stop])
        return select_outputs(weight, torch.cat(kept))

    def rows(self, layer: str, weight: Weight) -> Weight:
        """This rank's inputs. The ranks' products add up to the whole layer's."""
        share = self.share(layer, weight.in_features, "inputs")
        return cut_inputs(weight, share.start, share.stop)


def separate_heads(weight: Weight, heads: int) -> Weight:
    """Turn outputs stored as q, k, v for each head into all of q, then k, then v."""
    outputs = torch.arange(weight.out_features, device=weight.codes.device)
    return select_outputs(weight, outputs.view(heads, 3, -1).transpose(0, 1).flatten())

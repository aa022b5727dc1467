"""What the quantizers need to know about one block. Names are relative to the block."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantdock.quantize.rounding.folds import Fold, QueryKey


@dataclass(frozen=True, eq=False)
class Stage:
    """Linear layers that read the same input."""

    layers: tuple[str, ...]
    fold: Fold | None = None
    writes: bool = False  # its output is as wide as the hidden state
    residual: str | None = None  # its output is added to this module's input,
    residual_scale: float = 1.0  # after being multiplied by this
    experts: str | None = None  # the list that its layers are in: each sees only some tokens

    def expert_of(self, layer: str) -> str:
        assert self.experts is not None
        return f"{self.experts}.{layer[len(self.experts) + 1 :].partition('.')[0]}"

    @property
    def inputs(self) -> list[str]:
        """One layer for each different set of tokens."""
        if self.experts is None:
            return [self.layers[0]]
        return list({self.expert_of(layer): layer for layer in self.layers}.values())

    @property
    def role(self) -> str:
        """The same for stages that differ only in their expert."""
        first = self.layers[0]
        return first if self.experts is None else first.replace(self.expert_of(first), self.experts)


@dataclass(frozen=True, eq=False)
class Anatomy:
    stages: tuple[Stage, ...] = ()  # in the order in which they run
    norms: Mapping[str, float] = field(default_factory=dict)  # with what each adds to its weight
    query_key: QueryKey | None = None

    @property
    def layers(self) -> list[str]:
        return [layer for stage in self.stages for layer in stage.layers]

    def by_role(self) -> list[list[Stage]]:
        roles = defaultdict(list)
        for stage in self.stages:
            roles[stage.role].append(stage)
        return list(roles.values())

    def folds(self) -> dict[Fold, list[Stage]]:
        """A norm may feed both a shared expert and the routed ones."""
        folds = defaultdict(list)
        for stage in self.stages:
            if stage.fold is not None:
                folds[stage.fold].append(stage)
        return dict(folds)

"""From a tensor's name in a checkpoint to its name in this version of Transformers' model."""

import re
from collections.abc import Container
from typing import Any

from transformers import PreTrainedModel


class Naming:
    def __init__(self, model: PreTrainedModel) -> None:
        self._prefix, self._children = f"{model.base_model_prefix}.", dict(model.named_children())
        self._patterns = getattr(model, "_checkpoint_conversion_mapping", None) or {}
        self._rules: tuple[list[Any], list[Any]] | None = None
        try:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightRenaming
        except ImportError:  # Transformers 4
            return
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._rules = renamings, [rule for rule in rules if not isinstance(rule, WeightRenaming)]

    def tensor(self, stored: str) -> str:
        return self._prefixed(self._renamed(stored))

    def layer(self, stored: str) -> str:
        return self.tensor(f"{stored}.weight").removesuffix(".weight")

    def is_rearranged(self, stored: str) -> bool:
        """Whether Transformers stacks, cuts or permutes this tensor as it loads."""
        if self._rules is None:
            return False
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(stored, *self._rules)[1] is not None

    def targets(self, stored: str, known: Container[str]) -> tuple[str, ...]:
        """Those of the model's tensors that this one fills, wholly or in part."""
        names = [self._renamed(stored)]
        if self._rules is not None:
            from transformers.core_model_loading import rename_source_key

            name, pattern = rename_source_key(stored, *self._rules)
            rules = (rule for rule in self._rules[1] if pattern in rule.source_patterns)
            parts = next((rule.target_patterns for rule in rules), [""])
            names = [name.replace(parts[0], part) for part in parts]
        for each in names, [stored]:
            for spelled in each, list(map(self._prefixed, each)):
                if spelled[0] in known:
                    return tuple(name for name in spelled if name in known)
        return ()

    def as_saved(self, name: str) -> str:
        """The inverse of `tensor`, for one that is not rearranged."""
        if self._rules is None:
            return name
        from transformers.core_model_loading import rename_source_key

        renamings = [rule.reverse_transform() for rule in self._rules[0][::-1]]
        return str(rename_source_key(name, renamings, [])[0])

    def _renamed(self, key: str) -> str:
        if self._rules is not None:
            from transformers.core_model_loading import rename_source_key

            return str(rename_source_key(key, self._rules[0], [])[0])
        for pattern, target in self._patterns.items():
            if re.search(pattern, key):
                return re.sub(pattern, target, key)
        return key

    def _prefixed(self, name: str) -> str:
        if name.partition(".")[0] in self._children or "." not in name:
            return name
        is_prefixed = name.startswith(self._prefix)
        return name.removeprefix(self._prefix) if is_prefixed else self._prefix + name

"""From a tensor's name in a checkpoint to its name in this version of Transformers' model."""

import re
from collections.abc import Container
from typing import Any

from transformers import PreTrainedModel

try:
    from transformers.conversion_mapping import get_model_conversion_mapping as _rules_of
    from transformers.core_model_loading import WeightRenaming, rename_source_key
except ImportError:  # Transformers 4 only renames, by pairs of a pattern and a target
    WeightRenaming = tuple

    def _rules_of(model: Any) -> list[tuple[str, str]]:
        return list((getattr(model, "_checkpoint_conversion_mapping", None) or {}).items())

    def rename_source_key(key: str, renamings: Any, converters: Any) -> tuple[str, None]:
        fitting = (re.sub(old, new, key) for old, new in renamings if re.search(old, key))
        return next(fitting, key), None


class Naming:
    def __init__(self, model: PreTrainedModel) -> None:
        self._prefix, self._children = f"{model.base_model_prefix}.", dict(model.named_children())
        rules = _rules_of(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if not isinstance(rule, WeightRenaming)]

    def tensor(self, stored: str) -> str:
        return self._prefixed(rename_source_key(stored, self._renamings, [])[0])

    def layer(self, stored: str) -> str:
        return self.tensor(f"{stored}.weight").removesuffix(".weight")

    def is_rearranged(self, stored: str) -> bool:
        """Whether Transformers stacks, cuts or permutes this tensor as it loads."""
        return rename_source_key(stored, self._renamings, self._converters)[1] is not None

    def targets(self, stored: str, known: Container[str]) -> tuple[str, ...]:
        """Those of the model's tensors that this one fills, wholly or in part."""
        name, pattern = rename_source_key(stored, self._renamings, self._converters)
        rules = (rule for rule in self._converters if pattern in rule.source_patterns)
        parts = next((rule.target_patterns for rule in rules), [""])
        for each in [name.replace(parts[0], part) for part in parts], [stored]:
            for spelled in each, list(map(self._prefixed, each)):
                if spelled[0] in known:
                    return tuple(name for name in spelled if name in known)
        return ()

    def as_saved(self, name: str) -> str:
        """The inverse of `tensor`, for one that is not rearranged."""
        rules = (rule for rule in self._renamings[::-1] if not isinstance(rule, tuple))
        return str(rename_source_key(name, [rule.reverse_transform() for rule in rules], [])[0])

    def _prefixed(self, name: str) -> str:
        if name.partition(".")[0] in self._children or "." not in name:
            return name
        is_prefixed = name.startswith(self._prefix)
        return name.removeprefix(self._prefix) if is_prefixed else self._prefix + name

"""A PEFT adapter's folder, given where a model is expected."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file, is_peft_available

from quantdock.checkpoint.store.files import read_json
from quantdock.checkpoint.store.leftovers import some
from quantdock.errors import QuantdockError


@dataclass(frozen=True)
class Adapter:
    source: str
    hub: dict[str, Any]

    def attach(self, model: PreTrainedModel, name: str = "default") -> None:
        if not is_peft_available():
            raise QuantdockError(f"{self.source} holds an adapter: pip install peft")
        report = model.load_adapter(self.source, name, adapter_kwargs=dict(self.hub))
        # Transformers only warns, and leaves that part of the adapter out.
        if unplaced := getattr(report, "unexpected_keys", None):
            raise QuantdockError(f"{self.source}: the model has no place for {some(unplaced)}")
        if missing := getattr(report, "missing_keys", None):
            raise QuantdockError(f"{self.source}: the adapter lacks {some(missing)}")


def find_adapter(
    source: str | Path, hub: dict[str, Any], options: dict[str, Any] | None = None
) -> tuple[Adapter | None, str | Path]:
    """The adapter at ``source``, if any, and where its model is.

    ``options`` are ``adapter_kwargs``, in which the Auto classes leave an adapter that they found.
    """
    own = hub | (options or {})
    if found := own.pop("_adapter_model_path", None):
        return Adapter(str(found), own), source
    try:
        config = find_adapter_config_file(str(source), **own)
    except (OSError, ValueError):  # loading the model will say why
        return None, source
    if config is None:
        return None, source
    if os.path.exists(Path(source, "config.json")):
        return Adapter(str(source), own), source
    base = read_json(Path(config)).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise QuantdockError(f"{config} names no base_model_name_or_path")
    return Adapter(str(source), own), base

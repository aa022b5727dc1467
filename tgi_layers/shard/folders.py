"""Where the model that a shard is to serve lies on disk, and what its config says."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import try_to_load_from_cache

from quantdock.checkpoint.read.ownership import holds_packed_layers
from quantdock.checkpoint.store.files import locate, read_config
from quantdock.errors import QuantdockError


def config_folder(model_id: str, revision: str | None) -> Path:
    try:
        return locate(model_id, revision, weights=False)
    except QuantdockError:
        # TGI starts from a read-only cache that lacks some of the files that we would fetch.
        with suppress(ValueError):
            cached = try_to_load_from_cache(model_id, "config.json", revision=revision)
            if isinstance(cached, str):
                return Path(cached).parent
        raise


def model_config(folder: Path) -> dict[str, Any]:
    """A dense model's config is held only to TGI's own standard, which lets a key repeat."""
    try:
        return read_config(folder)
    except QuantdockError:
        if not holds_packed_layers(folder):
            with suppress(ValueError, TypeError, OSError):
                return dict(json.loads((folder / "config.json").read_bytes()))
        raise


def served_model(model_id: str, revision: str | None) -> tuple[str, str | None, dict[str, Any]]:
    """A speculator's folder names the model that it drafts for."""
    config = model_config(config_folder(model_id, revision))
    if "medusa_num_heads" in config or config.get("model_type") == "mlp_speculator":
        return served_model(config["base_model_name_or_path"], "main")
    return model_id, revision, config


@contextmanager
def whole_folder(model_id: str, revision: str | None) -> Iterator[Path]:
    """WEIGHTS_CACHE_OVERRIDE keeps a hub model's weights apart from its configs."""
    folder = config_folder(model_id, revision)
    override = os.environ.get("WEIGHTS_CACHE_OVERRIDE")
    if not override or os.path.isdir(model_id):
        yield folder
        return
    files = [*folder.glob("*.json"), *folder.glob("*.py"), *Path(override).glob("*.safetensors")]
    with TemporaryDirectory() as scratch:
        for file in files:
            Path(scratch, file.name).symlink_to(file.absolute())
        yield Path(scratch)

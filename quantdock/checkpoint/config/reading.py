"""Finding a folder's quantization configs, and handing them to their dialect's reader."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantdock.checkpoint.config import dialects
from quantdock.checkpoint.config.dialects import modelopt
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.store.files import config_file, read_config, read_json
from quantdock.errors import QuantdockError, UnsupportedFormat

SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")


def parse_spec(config: Mapping[str, Any], origin: str = "quantization_config") -> Spec:
    return dialects.read({origin: config})


def read_spec(folder: Path) -> Spec | None:
    """From ``config.json`` and the side files. None if none of them mentions quantization."""
    configs = quantization_configs(folder)
    return dialects.read(configs) if configs else None


def quantization_configs(folder: Path) -> dict[str, dict[str, Any]]:
    """Each quantization config in a folder, as written, by the file that holds it."""
    found = {str(config_file(folder)): _stated_in(read_config(folder))}
    for name in SIDE_FILES:
        if (folder / name).exists():
            found[str(folder / name)] = read_json(folder / name)
    found = {origin: value for origin, value in found.items() if value}
    # Other quantizers copy ModelOpt's file along from the model that they began with.
    is_modelopts = all(dialects.label_of(each) == "modelopt" for each in found.values())
    side_file = folder / modelopt.SIDE_FILE
    if is_modelopts and side_file.exists() and dialects.label_of(stated := read_json(side_file)):
        found[str(side_file)] = stated
    return found


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config, as that of its dense form."""
    kept = {key: value for key, value in config.items() if not _is_quantization(key, value)}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = without_quantization(kept["text_config"])
    return kept


def may_be_ours(folder: Path) -> bool:
    """For configs that we refuse, such as one that repeats a key: judged as engines read them."""
    if any((folder / name).exists() for name in SIDE_FILES):
        return True
    try:
        stated = _stated_in(json.loads((folder / "config.json").read_bytes()))
        return bool(stated and not dialects.label_of(stated) and parse_spec(stated))
    except UnsupportedFormat:
        return False
    except QuantdockError:
        return True
    except (OSError, ValueError, RecursionError):  # the engine will say so too
        return False


def _is_quantization(key: str, value: Any) -> bool:
    if key == "compression_config":  # compressed-tensors' name for it until 2024
        return dialects.label_of(value) is not None
    return key.strip().lower() == "quantization_config"


def _stated_in(config: Any) -> Any:
    """The outermost, under its newest name."""
    for holder in (config, config.get("text_config")) if isinstance(config, dict) else ():
        for key, value in sorted(holder.items(), reverse=True) if isinstance(holder, dict) else ():
            if value and _is_quantization(key, value):
                return value
    return None

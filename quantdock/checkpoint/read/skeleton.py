"""The model that a config describes, with empty parameters, or the line that prevents it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM

from quantdock.checkpoint.config.reading import without_quantization
from quantdock.checkpoint.store import params
from quantdock.checkpoint.store.files import config_file, read_config, read_text
from quantdock.errors import QuantdockError, UnsupportedFormat


def empty_model(folder: Path, trust_remote_code: bool = False) -> Any:
    """Of the class that the config names, so that a classifier or a vision tower is kept."""
    stated = without_quantization(read_config(folder))
    if not stated:
        raise QuantdockError(f"{folder} has no config.json: give a Transformers model's folder")
    kind, is_remote = stated.get("model_type"), "auto_map" in stated
    is_known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if not is_known and not (is_remote and trust_remote_code):
        way_out = "check config.json, or upgrade Transformers"
        if is_remote:
            way_out = "it needs its own code: pass --trust-remote-code to run that"
        raise QuantdockError(
            f"{folder}: Transformers does not know the model_type {kind!r}; {way_out}"
        )
    try:
        with init_empty_weights(include_buffers=False):
            if is_remote and trust_remote_code:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
                return AutoModelForCausalLM.from_config(config, trust_remote_code=True)
            config = config_of(stated)
            named = getattr(transformers, (config.architectures or [""])[0], None)
            if getattr(named, "config_class", None) is type(config):
                return named._from_config(config)  # type: ignore[union-attr]
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # a bad value can fail anywhere in Transformers, as any type
        raise config_error(folder, error) from error


def config_of(values: dict[str, Any]) -> Any:
    """Transformers 5 writes infinity in a way of its own, which only its reader of files undoes."""
    if unread := values.get(params.UNREAD):
        raise UnsupportedFormat(f"only vLLM reads {', '.join(unread)} in Mistral's own layout")
    kind = transformers.CONFIG_MAPPING[values["model_type"]]
    return kind.from_dict(getattr(kind, "_decode_special_floats", dict)(values))


def config_error(folder: Path, error: Exception) -> QuantdockError:
    """Names the line and the key, where Transformers' own error quotes a key or a value."""
    path, reason = config_file(folder), " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, UnsupportedFormat):
        return UnsupportedFormat(f"{path}: {reason}; use the files with config.json")
    entries = list(_entries(read_config(folder)))
    suspects = [(k, v) for k, v in entries if re.search(rf"\b{re.escape(k)}\b", reason)]
    if isinstance(error, KeyError):  # a name was looked up in one of its tables
        suspects = [(k, v) for k, v in entries if (v,) == error.args] or suspects
        reason = f"Transformers does not know {reason}; check its spelling and case"
    for key, value in suspects:
        lines = enumerate(read_text(path).split("\n"), 1)
        places = [(json.dumps(value) not in line, n) for n, line in lines if f'"{key}"' in line]
        if places:
            return QuantdockError(
                f"{path}, line {min(places)[1]}: {key} is {json.dumps(value):.60}, "
                f"which describes no valid model: {reason}"
            )
    return QuantdockError(f"{path} describes no valid model: {reason}")


def _entries(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _entries(value)
        else:
            yield key, value

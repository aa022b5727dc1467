"""The model that a config describes, with empty parameters, or the line that prevents it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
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
    config = model_config(folder, trust_remote_code)
    with _blaming_config(folder), init_empty_weights(include_buffers=False):
        named = getattr(transformers, (config.architectures or [""])[0], None)
        is_remote = trust_remote_code and hasattr(config, "auto_map")
        if not is_remote and getattr(named, "config_class", None) is type(config):
            return named._from_config(config)  # type: ignore[union-attr]
        return AutoModelForCausalLM.from_config(config, trust_remote_code=is_remote)


def model_config(folder: Path, trust_remote_code: bool = False) -> Any:
    """Transformers' config of the model in its dense form."""
    stated = without_quantization(read_config(folder))
    if not stated:
        raise QuantdockError(f"{folder} has no config.json: give a Transformers model's folder")
    kind, is_remote = stated.get("model_type"), "auto_map" in stated
    if is_remote and trust_remote_code:
        with _blaming_config(folder):
            return AutoConfig.from_pretrained(folder, trust_remote_code=True)
    if not (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING):
        way_out = "check config.json, or upgrade Transformers"
        if is_remote:
            way_out = "it needs its own code: pass --trust-remote-code to run that"
        raise QuantdockError(
            f"{folder}: Transformers does not know the model_type {kind!r}; {way_out}"
        )
    if unread := stated.get(params.UNREAD):
        raise UnsupportedFormat(
            f"{config_file(folder)}: only vLLM reads {', '.join(unread)} in Mistral's own layout; "
            "use the files with config.json"
        )
    # Transformers 5 writes infinity in a way of its own, which only its reader of files undoes.
    known = transformers.CONFIG_MAPPING[kind]
    with _blaming_config(folder):
        return known.from_dict(getattr(known, "_decode_special_floats", dict)(stated))


@contextmanager
def _blaming_config(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a bad value can fail anywhere in Transformers, as any type
        raise _config_error(folder, error) from error


def _config_error(folder: Path, error: Exception) -> QuantdockError:
    """Names the line and the key, where Transformers' own error quotes a key or a value."""
    path, reason = config_file(folder), " ".join(str(error).split()) or type(error).__name__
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

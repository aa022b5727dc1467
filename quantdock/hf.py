"""Importing this makes Transformers' ``from_pretrained`` load our formats packed, on our kernels.

Transformers' own registry is not enough: it cannot take a config without a ``quant_method``, a
side file or AutoGPTQ's file names, and it loads random weights for a method that it does not know.
"""

import functools
import os
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from quantdock.checkpoint.config.dialects import label_of
from quantdock.checkpoint.config.reading import quantization_configs, read_spec
from quantdock.checkpoint.read.ownership import holds_packed_layers
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import locate
from quantdock.errors import QuantdockError, warn
from quantdock.modeling.adapters import find_adapter
from quantdock.modeling.loader import (
    HUB_OPTIONS,
    hub_options,
    load_checkpoint,
    load_model,
    stock_from_pretrained,
)

__all__ = ["load_model"]


def _is_ours(source: Any, hub: dict[str, Any]) -> bool:
    folder = Path(source, hub.get("subfolder", ""))
    if not os.path.isdir(folder):
        try:
            folder = Path(cached_file(source, "config.json", **hub)).parent
        except (OSError, ValueError, TypeError):  # Transformers will say why, in its own words
            return False
        if _is_shared_format(folder):  # its tensors decide, and either of us needs them
            folder = locate(source, **hub)
    if not holds_packed_layers(folder):
        return False
    spec = read_spec(folder)
    if spec is None or spec.changes is None:
        return True
    # Transformers can quantize activations, if it knows the method and finds it in config.json.
    return spec.label == "modelopt" or not (folder / "config.json").exists()


def _is_shared_format(folder: Path) -> bool:
    try:
        return any(map(label_of, quantization_configs(folder).values()))
    except QuantdockError:
        return False


def _skipped_packed_layers(report: dict[str, Any]) -> bool:
    """A hub model with no label shows what it is only once its weights are here."""
    suffixes = {key.rpartition(".")[2] for key in report["unexpected_keys"]}
    lacks_layers = bool(report["missing_keys"] and suffixes & {"qweight", "B", "down_proj_blocks"})
    return lacks_layers or not suffixes.isdisjoint(("weight_scale", "weight_scale_inv"))


@functools.wraps(stock_from_pretrained)
def _from_pretrained(
    cls: type[PreTrainedModel], pretrained_model_name_or_path: Any, *arguments: Any, **options: Any
) -> Any:
    source = pretrained_model_name_or_path
    if source is None or options.get("gguf_file"):
        return stock_from_pretrained(cls, source, *arguments, **options)
    hub = hub_options(options)
    try:
        adapter, base = find_adapter(source, hub, options.get("adapter_kwargs"))
    except QuantdockError:  # Transformers will say why, in its own words
        adapter, base = None, source
    if base != source:
        hub.pop("revision", None)  # the adapter's
    wants_report = options.pop("output_loading_info", False)
    if not _is_ours(base, hub):
        model, report = stock_from_pretrained(
            cls, source, *arguments, output_loading_info=True, **options
        )
        if not _skipped_packed_layers(report) or not _is_ours(locate(base, **hub), {}):
            return (model, report) if wants_report else model
        del model

    source, adapter_name = base, options.pop("adapter_name", "default")
    checkpoint = Checkpoint(locate(source, **hub))
    options = {k: v for k, v in options.items() if k not in (*HUB_OPTIONS, "adapter_kwargs")}
    if options.pop("quantization_config", None) is not None:
        warn(
            f"{source} is already quantized ({checkpoint.describe()}): the quantization_config "
            "argument is ignored"
        )
    config = options.pop("config", None)
    if not isinstance(config, PretrainedConfig):
        kept = {
            name: options.pop(name)
            for name in ("dtype", "torch_dtype", "attn_implementation")
            if name in options
        }
        config, options = cls.config_class.from_pretrained(
            config or checkpoint.folder, return_unused_kwargs=True, **options
        )
        options |= kept
    model, report = load_checkpoint(cls, checkpoint, config, *arguments, **options)
    model.name_or_path = model.config.name_or_path = str(source)
    if adapter:
        adapter.attach(model, adapter_name)
    return (model, report) if wants_report else model


PreTrainedModel.from_pretrained = classmethod(_from_pretrained)

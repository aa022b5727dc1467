"""Where a model's weights come from: a packed checkpoint, or a dense one quantized at load."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantdock.checkpoint.files import locate
from quantdock.checkpoint.spec import Spec, parse_spec, read_spec
from quantdock.errors import QuantdockError

if TYPE_CHECKING:
    from quantdock.checkpoint.reader import Checkpoint

FILE_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt")
_AT_LOAD_DEFAULTS = {"bits": 4, "group_size": 128}


def folder(model: Any, download_dir: str | None, *, weights: bool = True) -> Path:
    """The local folder of a ``ModelConfig``."""
    import vllm.envs

    source = model.model
    if vllm.envs.VLLM_USE_MODELSCOPE:
        from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

        source = maybe_download_from_modelscope(source, model.revision, download_dir)
    return locate(source, model.revision, weights=weights, cache_dir=download_dir)


def checkpoint(model: Any, download_dir: str | None) -> Checkpoint:
    from quantdock.checkpoint.reader import Checkpoint

    return Checkpoint(folder(model, download_dir))


def spec(model: Any, download_dir: str | None) -> Spec | None:
    """What the configs alone say, ``--hf-overrides`` included."""
    if settings := model.model_arch_config.quantization_config:
        return parse_spec(settings)
    return read_spec(folder(model, download_dir, weights=False))


def at_load_spec(additional_config: Any) -> Spec:
    """RotorQuant's settings from ``--additional-config '{"rotorquant": {...}}'``."""
    given = additional_config.get("rotorquant", {}) if isinstance(additional_config, dict) else {}
    where = "--additional-config: rotorquant"
    if not isinstance(given, Mapping) or not set(given) <= set(_AT_LOAD_DEFAULTS):
        raise QuantdockError(f"{where} is {given!r}; it takes only bits and group_size")
    settings = {**_AT_LOAD_DEFAULTS, **given, "rotation": "butterfly", "version": 1}
    result = parse_spec({"quant_method": "rotorquant", **settings}, where)
    size = result.group_size or 0
    if size < 32 or size.bit_count() != 1:
        raise QuantdockError(f"{where}: group_size is {size}; it must be a power of two from 32")
    return result


def check(args: Any, model: Any) -> None:
    """Refuse before any worker starts, where the message is not buried under their tracebacks."""
    method = f"--quantization {model.quantization}"
    if args.load_format not in (*FILE_FORMATS, "dummy") or model.model_weights:
        raise QuantdockError(
            f"{method} reads a local folder or a hub model, not --load-format {args.load_format} "
            "or object storage: copy the model to a folder"
        )
    if args.cpu_offload_gb or args.offload_group_size:
        raise QuantdockError(f"{method} cannot offload weights: leave out the offload options")
    if model.quantization == "rotorquant":
        at_load_spec(args.additional_config)
    if args.load_format == "dummy":
        spec(model, args.download_dir)
        return
    if isinstance(args.hf_overrides, Mapping) and "quantization_config" in args.hf_overrides:
        raise QuantdockError(
            f"{method} goes by the checkpoint's own files, so --hf-overrides cannot set its "
            "quantization_config: use QUANTDOCK_ZERO_POINTS or --additional-config, or leave it out"
        )
    source = checkpoint(model, args.download_dir)
    source.describe()  # reads every g_idx and the zero points
    has_leftovers = len(source.dense_names) < len(source.files.headers)
    if not (source.layers or has_leftovers or model.quantization == "rotorquant"):
        raise QuantdockError(
            f"{model.model} is not quantized, so {method} cannot serve it: run `quantdock "
            "quantize` first, or use --quantization rotorquant to quantize it while it loads"
        )

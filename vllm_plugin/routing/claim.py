"""Which checkpoints are ours: those asked for, and those that vLLM would refuse or misread."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from vllm.logger import init_logger

from quantdock.checkpoint.config.dialects import label_of
from quantdock.checkpoint.config.settings import QUANT_METHODS
from quantdock.checkpoint.config.spec import (
    SIDE_FILES,
    MisreadFormat,
    Spec,
    UnsupportedFormat,
    parse_spec,
    quantization_configs,
)
from quantdock.checkpoint.store.tensors import TensorFiles
from quantdock.errors import QuantdockError
from quantdock.hosting.plan import Model
from vllm_plugin import features
from vllm_plugin.loading import sources
from vllm_plugin.routing import stock

QUANTIZATION_NAMES = ("quantdock", "omniquant", "rotorquant", "awq-ipex", "awq_ipex")
_STOCK = ("gptq", "auto_gptq", "gptq_marlin", "awq", "auto_awq", "awq_marlin", "marlin")
_STOCK_WITH_SCHEMES = ("compressed-tensors", "auto-round", "inc", "fp8")
_OURS_BY_NAME = re.compile(r"\.(qweight|qkt_smooth_scale|weight_quantizer\.scales)$|proj\.B$")

logger = init_logger("vllm.quantdock")


def by_label(settings: Mapping[str, Any], requested: str | None) -> str | None:
    """Our method for a quantization config, as far as the config alone can tell."""
    label, has_schemes = _label(settings), label_of(settings) is not None
    if requested in QUANTIZATION_NAMES and (has_schemes or label in ("", *QUANT_METHODS)):
        return requested
    if requested == "quantdock":
        parse_spec(settings)  # names what we do not read
    if has_schemes and requested in (None, *_STOCK_WITH_SCHEMES):
        reason = _scheme_refusal(settings)
        return reason and _claimed("quantdock", reason)
    if label and label not in QUANT_METHODS:
        return None
    if requested == "humming" and label == "gptq" and settings.get("sym") is False:
        _warn_about_humming(settings)
    if requested not in (None, *_STOCK) or not (label or requested):
        return None
    if (reason := _config_refusal(settings)) is None:
        return None
    return _claimed(QUANT_METHODS.get(label or requested or "", "gptq"), reason)


def by_contents(args: Any, model: Any) -> None:
    """Claim by the files too, and refuse early what we could not load. Updates ``model``."""
    if model.quantization is None and _looks_packed(model, args):
        model.quantization = _claimed("gptq", "config.json does not say how it is quantized")
    elif model.quantization in _STOCK and (reason := _refusal(args, model)):
        model.quantization = _claimed("awq" if "awq" in model.quantization else "gptq", reason)
    elif model.quantization in _STOCK_WITH_SCHEMES and (reason := _packing_refusal(args, model)):
        model.quantization = _claimed("quantdock", reason)
    if model.quantization in QUANTIZATION_NAMES:
        features.require(features.PACKED)
        sources.check(args, model)
    elif model.quantization in (*_STOCK, *_STOCK_WITH_SCHEMES) and args.quantization is None:
        _mention_the_flag(model)


def require_soft_cap(hf_config: Any) -> None:
    """A model that we serve never runs on attention that might drop its cap."""
    if Model.from_config(hf_config.to_dict()).soft_cap:
        features.require(features.ATTENTION)


def _claimed(family: str, reason: str) -> str:
    method = {"awq": "awq-ipex", "gptq": "omniquant", "marlin": "omniquant"}.get(family, family)
    logger.debug("quantdock: serving with %s, because %s", method, reason)
    return method


def _label(settings: Mapping[str, Any]) -> str:
    return str(settings.get("quant_method") or "").strip().lower().replace("-", "_")


def _warn_about_humming(settings: Mapping[str, Any]) -> None:
    if "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format")):
        logger.warning_once(
            "quantdock: humming misreads the zero points of asymmetric GPTQ v1 checkpoints; "
            "leave out --quantization to serve this one correctly"
        )


def _mention_the_flag(model: Any) -> None:
    if spec := _readable(model.model_arch_config.quantization_config or {}):
        rounding = ", without rounding activations or the KV cache" * bool(spec.changes)
        logger.info_once(
            "quantdock: vLLM serves this model itself; --quantization quantdock runs it on "
            f"quantdock's kernels{rounding}"
        )


def _readable(settings: Mapping[str, Any]) -> Spec | None:
    """Quietly, since the model may stay with vLLM, which may know more of its format."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(QuantdockError):
        return parse_spec(settings)
    return None


def _operator_refusal() -> str | None:
    from vllm.platforms import current_platform

    if current_platform.is_cpu() and not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        return "this vLLM has no quantized operators for this CPU"
    return None


def _scheme_refusal(settings: Mapping[str, Any]) -> str | None:
    """For compressed-tensors, AutoRound, FP8 and EXL3."""
    spec = _readable(settings)
    return _operator_refusal() or (stock.config_refusal(spec, settings) if spec else None)


def _packing_refusal(args: Any, model: Any) -> str | None:
    """Only odd widths have tensors that their config does not describe."""
    spec = _readable(model.model_arch_config.quantization_config or {})
    has_odd_width = spec is not None and any(32 % scheme.bits for scheme in spec.schemes)
    if has_odd_width and args.load_format in sources.FILES_OF_FORMAT:
        with contextlib.suppress(QuantdockError):
            return stock.tensor_refusal(sources.checkpoint(model, args))
    return None


def _config_refusal(settings: Mapping[str, Any]) -> str | None:
    """Why vLLM's own methods would fail on this config. None leaves it to them."""
    try:
        spec = parse_spec(settings)
    except UnsupportedFormat:
        return None
    except QuantdockError:
        return "its config is irregular"  # the side files may complete it, or we say what is wrong
    if reason := _operator_refusal() or stock.config_refusal(spec, settings):
        return reason
    return None if features.has(features.ROUTING) else "its files cannot be checked"


def _refusal(args: Any, model: Any) -> str | None:
    """The same for a checkpoint whose label vLLM accepts."""
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.platforms import current_platform

    try:
        settings = model.model_arch_config.quantization_config
        if settings is None:
            found = quantization_configs(sources.folder(model, args, weights=False))
            family = "awq" if "awq" in model.quantization else "gptq"
            if not found:
                return "it has no quantization config"
            settings = {"quant_method": family, **next(iter(found.values()))}
        if reason := _config_refusal(settings):
            return reason
        spec = parse_spec(settings)
        if model.dtype == torch.float32:
            return "vLLM's kernels do not take float32"
        needed = get_quantization_config(model.quantization).get_min_capability()
        if current_platform.is_cuda() and not current_platform.has_device_capability(needed):
            return "vLLM's kernels need a newer GPU"
        if reason := stock.group_refusal(spec, _input_sizes(model, args.tensor_parallel_size)):
            return reason
        if args.load_format in sources.FILES_OF_FORMAT:
            return stock.tensor_refusal(sources.checkpoint(model, args))
    except UnsupportedFormat:
        return None
    except QuantdockError as error:  # vLLM might load it regardless; our loader names the fault
        return str(error)
    except Exception as error:  # vLLM may still know what to do with it
        logger.debug("quantdock: leaving the checkpoint to vLLM: %s", error)
    return None


def _input_sizes(model: Any, ranks: int) -> list[int]:
    text = model.hf_text_config
    sizes = [model.get_hidden_size()]
    if not (model.is_moe or model.use_mla):  # vLLM's expert kernels regroup
        heads = getattr(text, "num_attention_heads", 0) * model.get_head_size()
        inner = getattr(text, "intermediate_size", None) or getattr(text, "ffn_dim", 0)
        sizes += [size // ranks for size in (heads, inner) if isinstance(size, int)]
    return sizes


def _looks_packed(model: Any, args: Any) -> bool:
    """Runs for every unquantized model, so it reads little, and no failure may escape."""
    try:
        from vllm.transformers_utils.repo_utils import file_or_path_exists

        if args.load_format != "dummy" and (names := list(_tensor_names(model))):
            return any(map(_OURS_BY_NAME.search, names))
        if settings := model.model_arch_config.quantization_config:
            return bool(parse_spec(settings))
        if any(file_or_path_exists(model.model, name, model.revision) for name in SIDE_FILES):
            return sources.spec(model, None) is not None
    except MisreadFormat:
        return True
    except Exception as error:
        logger.debug("quantdock: could not look into %s: %s", model.model, error)
    return False


def _tensor_names(model: Any) -> Iterable[str]:
    """Without downloading any weights. Empty where that cannot tell."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata
    from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

    name, revision = model.model, model.revision
    if model.model_weights:
        return sources.checkpoint(model, None).files.headers
    if Path(name).is_dir():
        labelled = bool(quantization_configs(Path(name)))
        return TensorFiles(Path(name), packed=labelled).headers
    for index in "model.safetensors.index.json", "pytorch_model.bin.index.json":
        if file_or_path_exists(name, index, revision):
            return list(get_hf_file_to_dict(index, name, revision)["weight_map"])
    return list(get_safetensors_params_metadata(name, revision=revision))

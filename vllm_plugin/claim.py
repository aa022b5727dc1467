"""Which checkpoints are ours: those asked for, and those that vLLM would refuse or misread."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger

from quantdock.checkpoint.settings import QUANT_METHODS
from quantdock.checkpoint.spec import (
    SIDE_FILES,
    Spec,
    UnsupportedFormat,
    parse_spec,
    quantization_configs,
)
from quantdock.errors import QuantdockError
from vllm_plugin import sources

if TYPE_CHECKING:
    from quantdock.checkpoint.reader import Checkpoint

QUANTIZATION_NAMES = ("omniquant", "rotorquant", "awq-ipex", "awq_ipex")
_STOCK = ("gptq", "auto_gptq", "gptq_marlin", "awq", "auto_awq", "awq_marlin", "marlin")
_STOCK_FORMATS = ("gptq", "awq_gemm")
_STOCK_GROUP_SIZES = (-1, 32, 64, 128)
_STOCK_KEYS: dict[str, list[tuple[tuple[str, ...], type]]] = {
    "gptq": [(("bits",), int), (("group_size",), int), (("desc_act",), bool), (("sym",), bool)],
    "awq": [
        (("w_bit", "bits"), int),
        (("q_group_size", "group_size"), int),
        (("zero_point",), bool),
    ],
}
_OURS_BY_NAME = re.compile(r"\.(qweight|qkt_smooth_scale|weight_quantizer\.scales)$|proj\.B$")
_DENSE_IN_STOCK = re.compile(r"(embed_tokens|block_sparse_moe\.gate)$")
_FUSED = re.compile(r"\.([qkv]_proj)$|\.((?:gate|up)_proj|w[13])$")

logger = init_logger("vllm.quantdock")


def by_label(settings: Mapping[str, Any], requested: str | None) -> str | None:
    """Our method for a quantization config, as far as the config alone can tell."""
    label = _label(settings)
    if label and label not in QUANT_METHODS:
        return None
    if requested in QUANTIZATION_NAMES:
        return requested
    if requested == "humming" and label == "gptq" and settings.get("sym") is False:
        _warn_about_humming(settings)
    if requested not in (None, *_STOCK) or not (label or requested):
        return None
    if (reason := _config_refusal(settings)) is None:
        return None
    return _claimed(QUANT_METHODS.get(label or requested or "", "gptq"), reason)


def by_contents(args: Any, model: Any) -> None:
    """Claim by the files too, and refuse early what we could not load. Updates ``model``."""
    if model.quantization is None and _looks_packed(model, args.load_format == "dummy"):
        model.quantization = _claimed("gptq", "config.json does not say how it is quantized")
    elif model.quantization in _STOCK and (reason := _refusal(args, model)):
        model.quantization = _claimed("awq" if "awq" in model.quantization else "gptq", reason)
    if model.quantization in QUANTIZATION_NAMES:
        sources.check(args, model)


def _claimed(family: str, reason: str) -> str:
    method = {"awq": "awq-ipex", "rotorquant": "rotorquant"}.get(family, "omniquant")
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


def _config_refusal(settings: Mapping[str, Any]) -> str | None:
    """Why vLLM's own methods would fail on this config. None leaves it to them."""
    from vllm.platforms import current_platform

    try:
        spec = parse_spec(settings)
    except UnsupportedFormat:
        return None
    except QuantdockError:
        return "its config is irregular"  # the side files may complete it, or we say what is wrong
    if current_platform.is_cpu() and not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        return "this vLLM has no quantized operators for this CPU"
    label = settings.get("quant_method")
    if label not in _STOCK_KEYS or spec.format not in _STOCK_FORMATS:
        return f"vLLM has no loader for {label!r} in the {spec.format} layout"
    for keys, kind in _STOCK_KEYS[label]:
        if type(next((settings[key] for key in keys if key in settings), None)) is not kind:
            return f"vLLM needs {keys[-1]} as a plain {kind.__name__}"
    if label == "awq":
        return None if settings["zero_point"] else "vLLM needs AWQ with zero points"
    return _gptq_refusal(spec, settings)


def _gptq_refusal(spec: Spec, settings: Mapping[str, Any]) -> str | None:
    if spec.zero_points == "v2":
        return "vLLM ignores the v2 label"
    dynamic = settings.get("dynamic") or {}
    for override in {}, *(each for each in dynamic.values() if isinstance(each, dict)):
        layer = {**settings, **override}
        if layer["bits"] not in (4, 8) or not layer["sym"]:
            return "vLLM runs only symmetric 4-bit and 8-bit GPTQ"
        if layer["group_size"] not in _STOCK_GROUP_SIZES:
            return f"vLLM has no kernel for groups of {layer['group_size']}"
        if layer["desc_act"] and layer["group_size"] != -1:
            return "vLLM refuses act-order"
    return None


def _refusal(args: Any, model: Any) -> str | None:
    """The same for a checkpoint whose label vLLM accepts."""
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.platforms import current_platform

    try:
        settings = model.model_arch_config.quantization_config
        if settings is None:
            found = quantization_configs(sources.folder(model, args.download_dir, weights=False))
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
        if _splits_a_group(spec, model, args.tensor_parallel_size):
            return "vLLM needs whole groups in every layer and rank"
        if args.load_format in sources.FILE_FORMATS and not model.model_weights:
            return _tensor_refusal(sources.checkpoint(model, args.download_dir))
    except Exception as error:  # vLLM may still know what to do with it
        logger.debug("quantdock: leaving the checkpoint to vLLM: %s", error)
    return None


def _splits_a_group(spec: Spec, model: Any, ranks: int) -> bool:
    text = model.hf_text_config
    sizes = [model.get_hidden_size()]
    if not (model.is_moe or model.use_mla):  # vLLM's expert kernels regroup
        heads = getattr(text, "num_attention_heads", 0) * model.get_head_size()
        inner = getattr(text, "intermediate_size", None) or getattr(text, "ffn_dim", 0)
        sizes += [size // ranks for size in (heads, inner) if isinstance(size, int)]
    group_size = spec.group_size or -1
    return group_size > 0 and any(size % group_size for size in sizes)


def _tensor_refusal(checkpoint: Checkpoint) -> str | None:
    layers, spec = checkpoint.layers, checkpoint.spec
    if spec is None or not layers:
        return None
    if spec.format not in _STOCK_FORMATS:
        return f"a side file says that its layout is {spec.format}"
    if any(name.endswith("_smooth_scale") for name in checkpoint.files.headers):
        return "it holds OmniQuant's leftover tensors"
    if name := next(filter(_DENSE_IN_STOCK.search, layers), None):
        return f"vLLM keeps {name} dense"
    if _fused_parts_differ(checkpoint):
        return "vLLM cannot fuse layers that are packed differently"
    if spec.format != "gptq":
        return None
    if checkpoint.has_act_order:
        return "vLLM drops g_idx, which is not in order"
    sample = checkpoint.weight(min(layers, key=lambda name: layers[name].nbytes))
    if sample.zeros is not None and (sample.zeros != 1 << (sample.bits - 1)).any():
        return "it is labelled symmetric, but its zero points are not"
    return None


def _fused_parts_differ(checkpoint: Checkpoint) -> bool:
    kinds: dict[str, set[Any]] = {}
    dense = (name.removesuffix(".weight") for name in checkpoint.dense_names)
    for name in *checkpoint.layers, *dense:
        if match := _FUSED.search(name):
            layer = checkpoint.layers.get(name)
            fused = f"{name[: match.start()]}.{match.lastindex}"
            kinds.setdefault(fused, set()).add(layer and (layer.bits, layer.group_size))
    return any(len(each) > 1 for each in kinds.values())


def _looks_packed(model: Any, dummy: bool) -> bool:
    """Runs for every unquantized model, so it reads little, and no failure may escape."""
    from vllm.transformers_utils.repo_utils import file_or_path_exists

    try:
        if not dummy and (names := list(_tensor_names(model))):
            return any(map(_OURS_BY_NAME.search, names))
        if settings := model.model_arch_config.quantization_config:
            return bool(parse_spec(settings))
        if any(file_or_path_exists(model.model, name, model.revision) for name in SIDE_FILES):
            return sources.spec(model, None) is not None
    except Exception as error:
        logger.debug("quantdock: could not look into %s: %s", model.model, error)
    return False


def _tensor_names(model: Any) -> Iterable[str]:
    """Without downloading any weights. Empty where that cannot tell."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata
    from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

    from quantdock.checkpoint.tensors import TensorFiles

    name, revision = model.model, model.revision
    if Path(name).is_dir():
        labelled = bool(quantization_configs(Path(name)))
        return TensorFiles(Path(name), packed=labelled).headers
    for index in "model.safetensors.index.json", "pytorch_model.bin.index.json":
        if file_or_path_exists(name, index, revision):
            return list(get_hf_file_to_dict(index, name, revision)["weight_map"])
    return list(get_safetensors_params_metadata(name, revision=revision))

"""Who serves a model. It is ours if asked for, or if vLLM would refuse or misread it."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from vllm.logger import init_logger

from quantdock.checkpoint.config.dialects import label_of
from quantdock.checkpoint.config.reading import SIDE_FILES, parse_spec, quantization_configs
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.formats import CODE_SUFFIXES
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store import gguf
from quantdock.checkpoint.store.tensors import TensorFiles
from quantdock.errors import DamagedFile, MisreadFormat, QuantdockError, UnsupportedFormat
from vllm_plugin import features
from vllm_plugin.loading import sources
from vllm_plugin.offload import settings as offloading
from vllm_plugin.routing import vllm_alone

OUR_METHODS = ("quantdock", "quantdock-8bit", "omniquant", "rotorquant", "awq-ipex", "awq_ipex")
# vLLM's names for the formats that we read too. They ask for a format, not for its kernels.
_GPTQ_AND_AWQ = ("gptq", "auto_gptq", "gptq_marlin", "awq", "auto_awq", "awq_marlin", "marlin")
_OTHER_FORMATS = (
    *("compressed-tensors", "auto-round", "inc", "fp8", "mxfp4", "gpt_oss_mxfp4"),
    *("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
)
_OUR_SUFFIXES = (
    *(*CODE_SUFFIXES, ".qkt_smooth_scale", ".weight_quantizer.scales"),
    *(".weight_scale", "_scale_inv", ".down_proj_blocks"),
)
# Hidden from models that we serve: gpt-oss's loader would expect raw bytes, and vLLM would keep
# ModelOpt's KV cache in FP8 without its scales.
_READ_BY_MODELS = ("mxfp4", "modelopt")

logger = init_logger("vllm.quantdock")


def route(model: Any, args: Any) -> None:
    """Sets ``model.quantization`` if the model is ours, and refuses what nobody could serve.

    ``args`` are the ``EngineArgs``, or None for a ``ModelConfig`` that is made without them.
    """
    from vllm import EngineArgs

    requested, load = model.quantization, args or EngineArgs
    settings = model.model_arch_config.quantization_config or {}
    is_target = args is not None and model.runner != "draft"
    if not _may_be_ours(model, settings, load):
        return None
    if requested in OUR_METHODS and is_target:
        sources.check_options(args, requested)
    is_cached = is_target and offloading.wants_cache(model, args.additional_config, args)
    try:
        is_read = load.load_format in sources.FILES_OF_FORMAT
        is_read = is_read and (is_cached or _needs_reading(model, settings, load))
        checkpoint = sources.checkpoint(model, load) if is_read else None
        spec = checkpoint.spec if checkpoint else sources.spec(model, load)
    except Exception as error:
        if not _is_left_unread(error, requested, settings):
            raise
        logger.debug("quantdock: leaving the checkpoint to vLLM: %s", error)
        return None
    if checkpoint and is_target:
        offloading.check_fit(model, args, checkpoint)
    if requested in vllm_alone.NAMED_KERNELS:
        return _refuse_misreading(requested, checkpoint)
    if requested not in OUR_METHODS:
        if requested is None and checkpoint and not sources.needs_our_loader(checkpoint):
            return None
        reason = _platform_refusal(model, spec) or vllm_alone.refusal(
            settings,
            checkpoint,
            _sharded_input_sizes(model, load.tensor_parallel_size),
            _expert_ranks(model, load),
        )
        reason = reason or ("vLLM has no cache of experts" if is_cached else None)
        if reason is None:
            return _leave_to_vllm(model, spec, checkpoint)
        model.quantization = spec.method if spec else "omniquant"
        logger.debug("quantdock: serving with %s, because %s", model.quantization, reason)
        if is_target:
            sources.check_options(args, model.quantization)
    features.require(features.PACKED)
    if label_of(settings) in _READ_BY_MODELS:
        for config in model.hf_config, model.hf_text_config:
            vars(config).pop("quantization_config", None)
    if checkpoint:
        model.quantdock_head = sources.head_of(checkpoint)
        if is_target:
            sources.check_contents(checkpoint, model)
    return None


def by_label(settings: Mapping[str, Any], requested: str | None) -> str | None:
    """For vLLM's own hook, which sees no files. Where ``route`` cannot run, nothing is risked."""
    if requested in OUR_METHODS:
        return requested
    if features.has(features.ROUTING) or requested not in (None, *_GPTQ_AND_AWQ, *_OTHER_FORMATS):
        return None
    with contextlib.suppress(UnsupportedFormat):
        return parse_spec(settings).method
    return None


def _may_be_ours(model: Any, settings: Mapping[str, Any], load: Any) -> bool:
    """From the configs, so that no other model's weights are opened or downloaded here."""
    requested = model.quantization
    if requested in OUR_METHODS:
        return True
    if not (settings.get("quant_method") or label_of(settings)):
        may_be_left = requested in (None, "fp8")  # which would round the codes without their scales
        return requested in _GPTQ_AND_AWQ or (may_be_left and _looks_packed(model, load))
    if requested not in (None, *_GPTQ_AND_AWQ, *_OTHER_FORMATS, *vllm_alone.NAMED_KERNELS):
        return False
    try:
        parse_spec(settings)
    except QuantdockError as error:
        return not _is_left_unread(error, requested, settings)
    return True


def _needs_reading(model: Any, settings: Mapping[str, Any], load: Any) -> bool:
    """Remote weights are not fetched here if their config alone shows that vLLM serves them."""
    is_local = Path(model.model).is_dir() and not model.model_weights
    if is_local or model.quantization in OUR_METHODS or not label_of(settings):
        return True
    text, ranks = model.hf_text_config, _expert_ranks(model, load)
    if model.is_moe and vllm_alone.may_have_one_group(text.to_dict(), ranks):  # its layers decide
        return True
    has_odd_width = any(32 % scheme.bits for scheme in parse_spec(settings).schemes if scheme.bits)
    return has_odd_width or not _has_operators() or bool(vllm_alone.refusal(settings, None))


def _is_left_unread(error: Exception, requested: str | None, settings: Mapping[str, Any]) -> bool:
    """vLLM knows more of compressed-tensors, FP8 and AutoRound than we do, but less of GPTQ."""
    if requested in OUR_METHODS or isinstance(error, MisreadFormat | DamagedFile):
        return False
    if label_of(settings):
        return _has_operators() and label_of(settings) not in ("exl3", gguf.LABEL)
    return isinstance(error, UnsupportedFormat)


def _refuse_misreading(method: str, checkpoint: Checkpoint | None) -> None:
    if checkpoint and (reason := vllm_alone.misreading(checkpoint, method)):
        raise QuantdockError(
            f"--quantization {method} would misread {checkpoint.folder}, because {reason}: leave "
            "out --quantization, or run `quantdock convert --to gptq_v2` for humming"
        )


def _leave_to_vllm(model: Any, spec: Spec | None, checkpoint: Checkpoint | None) -> None:
    if checkpoint and not model.model_weights:  # object storage would be read twice
        checkpoint.check_scales()
        checkpoint.check_dense_values()
    if model.quantization is None:
        rounding = ", without its scheme for activations or the cache" * bool(spec and spec.changes)
        logger.info_once(
            "quantdock: vLLM serves this model itself; --quantization quantdock runs it on "
            f"quantdock's kernels{rounding}"
        )


def _has_operators() -> bool:
    from vllm.platforms import current_platform

    return not current_platform.is_cpu() or hasattr(torch.ops._C, "cpu_gemm_wna16")


def _platform_refusal(model: Any, spec: Spec | None) -> str | None:
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.platforms import current_platform

    if not _has_operators():
        return "this vLLM has no quantized operators for this CPU"
    if spec is None or (spec.schemes and spec.label not in _READ_BY_MODELS):
        return None
    if spec.schemes and current_platform.is_cpu():
        return f"vLLM has no kernel for {spec.label} on most CPUs"
    own = spec.label if spec.schemes else "auto_awq" if "awq" in spec.format else "auto_gptq"
    if model.dtype == torch.float32 or (own == "mxfp4" and model.dtype != torch.bfloat16):
        return f"vLLM's kernels do not take {model.dtype}"
    method = get_quantization_config(own)
    is_cuda, needed = current_platform.is_cuda(), method.get_min_capability()
    is_too_old = is_cuda and not current_platform.has_device_capability(needed)
    return "vLLM's kernels need a newer GPU" if is_too_old else None


def _sharded_input_sizes(model: Any, ranks: int) -> list[int]:
    if model.is_moe or model.use_mla:
        return []
    text = model.hf_text_config
    heads = getattr(text, "num_attention_heads", 0) * model.get_head_size()
    inner = getattr(text, "intermediate_size", None) or getattr(text, "ffn_dim", 0)
    return [size // ranks for size in (heads, inner) if isinstance(size, int)]


def _expert_ranks(model: Any, load: Any) -> int:
    is_cut = model.is_moe and not load.enable_expert_parallel
    return load.tensor_parallel_size * load.data_parallel_size if is_cut else 1


def _looks_packed(model: Any, load: Any) -> bool:
    """Runs for every unquantized model, so it reads little, and no failure may escape."""
    try:
        from vllm.transformers_utils.repo_utils import file_or_path_exists

        if load.load_format != "dummy" and (names := list(_tensor_names(model))):
            return any(name.endswith(_OUR_SUFFIXES) for name in names)
        if model.model_arch_config.quantization_config or any(
            file_or_path_exists(model.model, name, model.revision) for name in SIDE_FILES
        ):
            return sources.spec(model, load) is not None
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

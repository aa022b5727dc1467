"""``import quantdock.gptqmodel`` extends GPTQModel's vLLM backend to every format that we serve.

GPTQModel refuses labels that it does not know before vLLM loads any plugin, and drops ``dtype=``.
Its other backends change in one way: they accept the asymmetric GPTQ files that quantdock writes.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from quantdock.checkpoint.read.ownership import holds_packed_layers
from quantdock.errors import QuantdockError
from quantdock.hosting.patching import wrap

try:
    import gptqmodel
except ModuleNotFoundError as error:
    if error.name != "gptqmodel":
        raise
    raise ImportError("GPTQModel is not installed: pip install 'gptqmodel==7.6.*'") from None

try:
    from gptqmodel.models.auto import check_and_get_model_definition
    from gptqmodel.models.loader import _validate_external_backend_format, get_model_local_path
    from gptqmodel.quantization.config import BaseQuantizeConfig, resolve_quant_format
    from gptqmodel.utils import vllm as runtime
    from gptqmodel.utils.backend import normalize_backend
    from gptqmodel.utils.hf import load_hf_tokenizer
except ImportError as error:
    raise ImportError(
        f"GPTQModel {gptqmodel.__version__} has moved what quantdock extends ({error}): "
        "pip install 'gptqmodel==7.6.*'"
    ) from None

__all__: list[str] = []

# GPTQModel keeps these from vLLM, and so must we.
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "resume_download",
    "revision",
    "subfolder",
    "use_auth_token",
)
_LOADER_OPTIONS = ("attn_implementation", "device", "device_map", "dtype", "torch_dtype", "backend")

_dtype: ContextVar[Any] = ContextVar("dtype", default=None)


def _from_quantized(original: Callable[..., Any], source: Any, options: dict[str, Any]) -> Any:
    asked = (options.get(name) for name in ("dtype", "torch_dtype"))
    token = _dtype.set(next((dtype for dtype in asked if dtype not in (None, "auto")), None))
    try:
        folder = _download(source, options)
        config = _native_config(folder)
        if _passes_to_vllm(config) or not holds_packed_layers(folder):
            return original(str(folder), **options)
        return _serve(str(folder), config, options)
    finally:
        _dtype.reset(token)


def _load(original: Callable[..., Any], source: Any, options: dict[str, Any]) -> Any:
    """``load`` takes a label that it does not know for a dense model."""
    if options.get("quantize_config") is None and holds_packed_layers(_download(source, options)):
        unused = ("quantize_config", "profile")
        kept = {name: value for name, value in options.items() if name not in unused}
        return gptqmodel.GPTQModel.from_quantized(source, **kept)
    return original(source, **options)


def _download(source: Any, options: dict[str, Any]) -> Path:
    return Path(get_model_local_path(str(source).strip(), **options))


def _native_config(folder: Path) -> Any:
    """GPTQModel's own description of the checkpoint, or None where it has no word for it."""
    try:
        return gptqmodel.QuantizeConfig.from_pretrained(str(folder))
    except (ValueError, KeyError, TypeError):
        return None


def _passes_to_vllm(config: Any) -> bool:
    if config is None:
        return False
    try:
        layout = resolve_quant_format(config.format, config.method)
        _validate_external_backend_format(gptqmodel.BACKEND.VLLM, layout)
    except ValueError:
        return False
    return True


def _serve(folder: str, config: Any, options: dict[str, Any]) -> Any:
    """Hand the folder to vLLM as it is, and wrap the engine as GPTQModel would."""
    passed = {k: v for k, v in options.items() if k not in (*_HUB_OPTIONS, *_LOADER_OPTIONS)}
    if passed.pop("adapter", None) is not None:
        raise QuantdockError(
            "GPTQModel's adapter= does not reach vLLM: pass enable_lora=True here, "
            "and lora_request= to generate"
        )
    trusted = passed.pop("trust_remote_code", False)
    tokenizer_trusted = passed.pop("tokenizer_trust_remote_code", trusted)
    definition = check_and_get_model_definition(folder, trusted)
    tokenizer = load_hf_tokenizer(folder, trust_remote_code=tokenizer_trusted)
    engine = runtime.load_model_by_vllm(model=folder, trust_remote_code=trusted, **passed)
    engine.config = runtime.get_vllm_model_config(engine)
    engine.device = runtime.get_vllm_device(engine)
    model = definition(
        engine,
        quantized=True,
        quantize_config=config,
        tokenizer=tokenizer,
        load_quantized_model=True,
        trust_remote_code=trusted,
        model_local_path=folder,
    )
    model._runtime_generate = runtime.vllm_generate
    return model


def _for_vllm(
    extension: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Routes the calls that ask for vLLM through ``extension``."""
    options = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    options.update(options.pop("kwargs", {}))
    if normalize_backend(options.get("backend")) != gptqmodel.BACKEND.VLLM:
        return original(*args, **kwargs)
    return extension(original, options.pop("model_id_or_path"), options)


def _with_dtype(original: Callable[..., Any], model: str, **options: Any) -> Any:
    if (dtype := _dtype.get()) is not None:
        options.setdefault("dtype", dtype)
    return original(model, **options)


def _has_safe_zero_points(original: Callable[..., Any], config: Any) -> bool:
    """GPTQModel trusts asymmetric v1 files only from itself, since writers differ on a zero point
    of 0. Ours never hold one. Only that check asks this question, despite its name."""
    writers = [writer for writer, _ in config.meta_get_versionable("quantizer")]
    return "quantdock" in writers or bool(original(config))


wrap(gptqmodel.GPTQModel, "from_quantized", partial(_for_vllm, _from_quantized))
wrap(gptqmodel.GPTQModel, "load", partial(_for_vllm, _load))
wrap(runtime, "load_model_by_vllm", _with_dtype)
wrap(BaseQuantizeConfig, "is_quantized_by_gptaq", _has_safe_zero_points)
